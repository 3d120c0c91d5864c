#include "runtime/submission/request.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace roundel {
namespace {

void validate_destination(const Operand& operand) {
  const TensorView& destination = operand.destination();
  if (destination.shape != operand.input.shape || destination.dtype != operand.input.dtype) {
    throw UsageError(fmt::format("the input is {}[{}], but the output is {}[{}]",
                                 info(operand.input.dtype).name,
                                 fmt::join(operand.input.shape, ", "), info(destination.dtype).name,
                                 fmt::join(destination.shape, ", ")));
  }
  if (repeats_elements(destination)) {
    throw UsageError(
        "cannot write into an expanded tensor, whose elements share memory; copy it first, or use "
        "the form that returns a new tensor");
  }
}

// Chunks are written back while later ones are still unread, so bytes that two tensors share would
// be reduced twice.
void refuse_shared_destinations(const std::vector<Operand>& operands) {
  struct Extent {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::size_t index;
  };
  std::vector<Extent> extents;
  for (std::size_t index = 0; index < operands.size(); ++index) {
    const Operand& operand = operands[index];
    const std::size_t size = bytes_of(operand.input);
    if (size == 0 || !travels_in_memory_order(operand)) continue;
    const auto begin = reinterpret_cast<std::uintptr_t>(operand.destination().data);
    extents.push_back({begin, begin + size, index});
  }
  std::sort(extents.begin(), extents.end(),
            [](const Extent& left, const Extent& right) { return left.begin < right.begin; });
  for (std::size_t next = 1; next < extents.size(); ++next) {
    if (extents[next].begin >= extents[next - 1].end) continue;
    const auto [first, second] = std::minmax(extents[next - 1].index, extents[next].index);
    throw UsageError(
        fmt::format("tensors {} and {} of the grouped call share memory, so they cannot both be "
                    "reduced in place",
                    first + 1, second + 1));
  }
}

// A GPU faults on a misaligned access, and that ends every other use of it in the process.
void validate_alignment(const TensorView& tensor) {
  const bool is_complex = info(tensor.dtype).category == Category::kComplex;
  const std::size_t scalar = size_of(tensor.dtype) / (is_complex ? 2 : 1);
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % scalar == 0) return;
  throw UsageError(
      fmt::format("the GPU tensor's address is not a multiple of {}, as {} needs; "
                  "copy it first",
                  scalar, info(tensor.dtype).name));
}

void validate_splits(const Request& request, std::int64_t group_size) {
  const std::int64_t rows = request.operands.front().input.shape.front();
  if (!request.splits) {
    if (rows % group_size == 0) return;
    throw UsageError(fmt::format("{} rows cannot be split evenly among {} ranks; pass splits", rows,
                                 group_size));
  }
  const std::vector<std::int64_t>& splits = *request.splits;
  if (std::ssize(splits) != group_size) {
    throw UsageError(
        fmt::format("splits has {} entries, but there are {} ranks", splits.size(), group_size));
  }
  std::int64_t left = rows;
  for (const std::int64_t split : splits) {
    if (split < 0 || split > left) {
      throw UsageError(
          fmt::format("splits [{}] must not be negative, or add up to more than the {} rows",
                      fmt::join(splits, ", "), rows));
    }
    left -= split;
  }
}

}  // namespace

void validate(const Request& request, std::span<const int> ranks) {
  const auto group_size = static_cast<int>(ranks.size());
  for (const Operand& operand : request.operands) {
    if (reduces(request.kind)) {
      Reduction::of(operand.input.dtype, request.op, request.prescale, request.postscale,
                    group_size);
    }
    if (operand.device != kHost) {
      validate_alignment(operand.input);
      validate_alignment(operand.destination());
    }
    if (is_elementwise(request.kind)) {
      validate_destination(operand);
    } else if (operand.input.shape.empty()) {
      throw UsageError("the tensor is 0-d and has no rows to work on; reshape it to 1-d first");
    }
  }
  if (request.kind == Kind::kReducescatter && request.op == ReduceOp::kAdasum) {
    throw UsageError("Adasum combines whole tensors, so it is for allreduce only");
  }
  if (request.kind == Kind::kAllreduce && request.operands.size() > 1) {
    refuse_shared_destinations(request.operands);
  }
  if (request.kind == Kind::kBroadcast &&
      !std::binary_search(ranks.begin(), ranks.end(), request.root)) {
    throw UsageError(
        request.process_set == 0
            ? fmt::format("root_rank is {}, but ranks go from 0 to {}", request.root,
                          group_size - 1)
            : fmt::format("root_rank is {}, but the process set has the global ranks [{}]",
                          request.root, fmt::join(ranks, ", ")));
  }
  if (request.kind == Kind::kAlltoall) validate_splits(request, group_size);
}

}  // namespace roundel
