#include "runtime/executor.hpp"

#include <numeric>

#include "ops/cpu/strided_copy.hpp"

namespace roundel {
namespace {

/// A row-major stand-in for a tensor that a back end cannot address as plain bytes.
struct Staged {
  explicit Staged(const TensorView& model)
      : buffer(bytes_of(model)),
        view{buffer.data(), model.dtype, model.shape, row_major_strides(model.shape)} {}

  Buffer buffer;
  TensorView view;
};

/// Consecutive blocks of so many rows each.
std::vector<ByteList> blocks_of(void* data, std::span<const std::int64_t> rows,
                                std::size_t row_bytes) {
  std::vector<ByteList> blocks;
  auto* next = static_cast<std::byte*>(data);
  for (const std::int64_t count : rows) {
    blocks.emplace_back(next, static_cast<std::size_t>(count) * row_bytes);
    next += blocks.back().size();
  }
  return blocks;
}

/// One block for each number, to exchange the numbers themselves.
std::vector<ByteList> cells_of(std::vector<std::int64_t>& numbers) {
  return blocks_of(numbers.data(), std::vector<std::int64_t>(numbers.size(), 1),
                   sizeof(std::int64_t));
}

std::vector<std::int64_t> even_shares(std::int64_t rows, std::size_t members) {
  std::vector<std::int64_t> shares(members);
  for (std::size_t member = 0; member < members; ++member) {
    shares[member] =
        static_cast<std::int64_t>(share_of(static_cast<std::size_t>(rows), members, member));
  }
  return shares;
}

}  // namespace

Executor::Executor(Backend& backend, std::span<const int> ranks, int rank,
                   std::size_t fusion_threshold, OnDone on_done)
    : backend_(&backend),
      ranks_(ranks),
      me_(member_of(rank)),
      fusion_threshold_(fusion_threshold),
      on_done_(std::move(on_done)) {}

Task Executor::run(std::span<Operation* const> operations) {
  list_parts(operations);
  const std::vector<Batch> batches = fuse(parts_, fusion_threshold_);
  for (const Batch& batch : batches) {
    const Part& first = parts_[batch.front()];
    if (is_elementwise(first.kind)) {
      co_await run_elementwise(batch);
    } else if (origins_[batch.front()].operand != nullptr) {
      co_await run_by_rows(*origins_[batch.front()].operation, first);
    }
    for (const std::size_t index : batch) {
      Operation& operation = *origins_[index].operation;
      if (--operation.unfinished_parts == 0) on_done_(operation);
    }
  }
}

void Executor::list_parts(std::span<Operation* const> operations) {
  parts_.clear();
  origins_.clear();
  for (Operation* operation : operations) {
    const Request& request = operation->request;
    operation->unfinished_parts = std::max<std::size_t>(request.operands.size(), 1);
    if (request.operands.empty()) {
      parts_.emplace_back();
      origins_.push_back({operation, nullptr});
    }
    for (const Operand& operand : request.operands) {
      Part part{request.kind, {}, request.root, bytes_of(operand.input)};
      if (reduces(request.kind)) {
        part.reduction = Reduction::of(operand.input.dtype, request.op, request.prescale,
                                       request.postscale, static_cast<int>(ranks_.size()));
      }
      parts_.push_back(part);
      origins_.push_back({operation, &operand});
    }
  }
}

Task Executor::run_elementwise(const Batch& batch) {
  const Part& first = parts_[batch.front()];
  const bool sends = first.kind == Kind::kAllreduce || first.root == ranks_[me_];
  ByteList input;
  ByteList output;
  std::vector<std::pair<Staged, const TensorView*>> staged;
  for (const std::size_t index : batch) {
    const Operand& operand = *origins_[index].operand;
    void* from = operand.input.data;
    void* to = operand.destination().data;
    if (!travels_in_memory_order(operand) ||
        (origins_[index].operation->needs_row_major && !is_row_major(operand.input))) {
      const TensorView& copy =
          staged.emplace_back(operand.input, &operand.destination()).first.view;
      if (sends) cpu::strided_copy(operand.input, copy);
      from = to = copy.data;
    }
    input.append(from, parts_[index].bytes);
    output.append(to, parts_[index].bytes);
  }

  if (first.kind == Kind::kAllreduce) {
    co_await backend_->allreduce(first.reduction, input, output);
  } else {
    co_await backend_->broadcast(sends ? input : output, member_of(first.root));
    if (sends) input.copy_to(output, 0, input.size());
  }
  for (const auto& copy : staged) cpu::strided_copy(copy.first.view, *copy.second);
}

// Row counts stay out of signatures, so that they can change without costing a cache entry.
// The members exchange them here, ahead of the rows.
Task Executor::run_by_rows(Operation& operation, const Part& part) {
  const TensorView& tensor = operation.request.operands.front().input;
  std::optional<Staged> staged;
  if (!is_row_major(tensor)) cpu::strided_copy(tensor, staged.emplace(tensor).view);
  void* data = staged ? staged->view.data : tensor.data;
  const std::size_t row_bytes =
      count_of(std::span(tensor.shape).subspan(1)) * size_of(tensor.dtype);
  Result& result = operation.result;
  const auto allocate = [&](std::int64_t rows) {
    result.shape = tensor.shape;
    result.shape.front() = rows;
    return result.data.reserve(static_cast<std::size_t>(rows) * row_bytes);
  };

  std::vector<std::int64_t> rows_to =
      operation.request.splits.value_or(even_shares(tensor.shape.front(), ranks_.size()));
  const std::vector<ByteList> outgoing = blocks_of(data, rows_to, row_bytes);
  if (part.kind == Kind::kReducescatter) {
    const ByteList output(allocate(rows_to[me_]), outgoing[me_].size());
    co_await backend_->reducescatter(part.reduction, outgoing, output);
    co_return;
  }

  result.rows_from.assign(ranks_.size(), tensor.shape.front());
  const std::vector<ByteList> counts_in = cells_of(result.rows_from);
  if (part.kind == Kind::kAllgather) {
    co_await backend_->allgather(counts_in[me_], counts_in);
  } else {
    const std::vector<ByteList> counts_out = cells_of(rows_to);
    co_await backend_->alltoall(counts_out, counts_in);
  }
  const std::vector<ByteList> incoming =
      blocks_of(allocate(std::reduce(result.rows_from.begin(), result.rows_from.end())),
                result.rows_from, row_bytes);
  if (part.kind == Kind::kAllgather) {
    const ByteList input(data, part.bytes);
    co_await backend_->allgather(input, incoming);
  } else {
    co_await backend_->alltoall(outgoing, incoming);
  }
}

std::size_t Executor::member_of(int rank) const {
  return static_cast<std::size_t>(std::lower_bound(ranks_.begin(), ranks_.end(), rank) -
                                  ranks_.begin());
}

}  // namespace roundel
