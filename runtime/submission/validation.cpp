#include "runtime/submission/validation.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "ops/byte_list.hpp"
#include "runtime/submission/overlap.hpp"

namespace roundel {
namespace {

std::string text_of(const TensorView& tensor) {
  return fmt::format("{}[{}]", info(tensor.dtype).name, fmt::join(tensor.shape, ", "));
}

std::string unlike(const TensorView& input, const TensorView& output) {
  return fmt::format("the input is {}, but the output is {}", text_of(input), text_of(output));
}

void refuse_expanded(const TensorView& destination) {
  if (!repeats_elements(destination)) return;
  throw UsageError(
      "cannot write into an expanded tensor, whose elements share memory; copy it first, or use "
      "the form that returns a new tensor");
}

void validate_destination(const Operand& operand) {
  const TensorView& destination = operand.destination();
  if (destination.shape != operand.input.shape || destination.dtype != operand.input.dtype) {
    throw UsageError(unlike(operand.input, destination));
  }
  refuse_expanded(destination);
}

void validate_outputs(const Request& request, std::span<const int> ranks) {
  const bool by_peer = has_peers(request);
  std::vector<bool> is_peer(by_peer ? ranks.size() : 0);
  for (const Operand& operand : request.operands) {
    if (operand.output || request.kind != Kind::kReducescatter) {
      refuse_expanded(operand.destination());
    }
    if (!by_peer) {
      if (operand.output && operand.peer == kNoPeer) continue;
      throw UsageError("either every tensor needs an output, or every tensor needs a rank");
    }
    if (!std::binary_search(ranks.begin(), ranks.end(), operand.peer)) {
      throw UsageError(fmt::format("a tensor is for rank {}, but the ranks are [{}]", operand.peer,
                                   fmt::join(ranks, ", ")));
    }
    if (reduces(request.kind) && operand.input.dtype != request.operands.front().input.dtype) {
      throw UsageError("the tensors of the list must all have the same dtype");
    }
    is_peer[group_rank_of(operand.peer, ranks)] = true;
  }
  if (by_peer && request.kind == Kind::kAlltoall &&
      (request.operands.size() != ranks.size() || std::ranges::count(is_peer, false) != 0)) {
    throw UsageError("there must be one tensor for each rank");
  }
}

/// How many elements the operand's output must have.
std::size_t count_of_result(Kind kind, const Operand& operand, std::size_t group_size,
                            std::size_t group_rank) {
  const std::span<const std::int64_t> shape = operand.input.shape;
  if (operand.peer != kNoPeer) {
    // Only the peer knows what it sends in an alltoall, so the ranks check that together.
    return count_of(kind == Kind::kAlltoall ? operand.destination().shape : shape);
  }
  if (kind != Kind::kReducescatter) {
    return count_of(shape) * (kind == Kind::kAllgather ? group_size : 1);
  }
  return share_of(static_cast<std::size_t>(shape.front()), group_size, group_rank) *
         count_of(shape.subspan(1));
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

void validate_splits(const Request& request, std::int64_t rows, std::int64_t group_size) {
  if (!request.splits) {
    if (rows % group_size == 0) return;
    throw UsageError(fmt::format("{} rows cannot be split evenly among {} ranks{}", rows,
                                 group_size, request.has_outputs ? "" : "; pass splits"));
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

/// The ranks that a request may name, in words.
std::string describe_members(const Request& request, std::span<const int> ranks) {
  if (request.process_set == 0) return fmt::format("ranks go from 0 to {}", ranks.size() - 1);
  return fmt::format("the process set has the global ranks [{}]", fmt::join(ranks, ", "));
}

void validate_message(const Request& request, std::span<const int> ranks) {
  const Operand& operand = request.operands.at(0);
  if (request.kind == Kind::kReceive) refuse_expanded(operand.input);
  if (operand.device != kHost) validate_alignment(operand.input);
  const bool is_from_any = request.kind == Kind::kReceive && operand.peer == kNoPeer;
  if (is_from_any || std::binary_search(ranks.begin(), ranks.end(), operand.peer)) return;
  throw UsageError(describe_members(request, ranks));
}

}  // namespace

void validate(const Request& request, std::span<const int> ranks) {
  if (is_point_to_point(request.kind)) return validate_message(request, ranks);
  const auto group_size = static_cast<int>(ranks.size());
  for (const Operand& operand : request.operands) {
    if (reduces(request.kind)) {
      Reduction::of(operand.input.dtype, request.op, request.prescale, request.postscale,
                    group_size);
    }
    if (operand.device != kHost) {
      if (reduces(request.kind) && is_bitwise(request.op)) {
        throw UsageError("NCCL has no bitwise op; move the tensor to the CPU for this call");
      }
      validate_alignment(operand.input);
      validate_alignment(operand.destination());
    }
    if (is_elementwise(request.kind)) {
      validate_destination(operand);
    } else if (operand.peer == kNoPeer) {
      if (operand.input.shape.empty()) {
        throw UsageError("the tensor is 0-d and has no rows to work on; reshape it to 1-d first");
      }
      if (request.kind == Kind::kAlltoall) {
        validate_splits(request, operand.input.shape.front(), group_size);
      }
    }
  }
  if (request.kind == Kind::kReducescatter && request.op == ReduceOp::kAdasum) {
    throw UsageError("Adasum combines whole tensors, so it is for allreduce only");
  }
  if (is_elementwise(request.kind)) {
    if (const std::string overlap = overlap_in(request); !overlap.empty())
      throw UsageError(overlap);
  }
  if (request.kind == Kind::kBroadcast &&
      !std::binary_search(ranks.begin(), ranks.end(), request.root)) {
    throw UsageError(
        fmt::format("root_rank is {}, but {}", request.root, describe_members(request, ranks)));
  }
  if (request.has_outputs) validate_outputs(request, ranks);
}

void validate_capture(const Request& request) {
  const auto refuse = [](std::string_view reason) {
    throw UsageError(fmt::format("a CUDA graph cannot capture this call, since {}", reason));
  };
  if (is_point_to_point(request.kind))
    refuse("a send and its receive are matched on the host. Call it outside the capture");
  if (allocates_result(request)) {
    refuse(
        "the ranks must agree on the size of its result in every call. Call it outside the "
        "capture, or use a collective that takes an output tensor, such as those of "
        "torch.distributed");
  }
  if (reduces(request.kind) && request.op == ReduceOp::kAdasum)
    refuse("Adasum runs on the host. Call it outside the capture");
  if (std::ranges::count(request.operands, kHost, &Operand::device) != 0) {
    refuse(
        "some of its tensors are on the CPU, which a replay would leave out. Move them to the GPU, "
        "or call it outside the capture");
  }
}

std::string misfit_of(const Request& request, std::span<const int> ranks, int rank) {
  for (const Operand& operand : request.operands) {
    if (!operand.output) continue;
    const TensorView& output = *operand.output;
    if (output.dtype != operand.input.dtype ||
        (keeps_shapes(request) && output.shape != operand.input.shape)) {
      return unlike(operand.input, output);
    }
    const std::size_t count =
        count_of_result(request.kind, operand, ranks.size(), group_rank_of(rank, ranks));
    if (count_of(output.shape) != count) {
      return fmt::format("the input is {}, so the output must have {} elements, but it is {}",
                         text_of(operand.input), count, text_of(output));
    }
  }
  return overlap_in(request);
}

}  // namespace roundel
