#include "runtime/execution/executor.hpp"

#include <numeric>

namespace roundel {
namespace {

/// A temporary row-major copy of a tensor that a back end cannot address as plain bytes.
struct Staged {
  Staged(Workspace& workspace, const TensorView& model)
      : memory(workspace.allocate_scratch(bytes_of(model))),
        view{memory.get(), model.dtype, model.shape, row_major_strides(model.shape)} {}

  std::shared_ptr<std::byte> memory;
  TensorView view;
};

/// Whether the request is a grouped call. One labelled tensor counts too, as in a bucket of one.
bool is_grouped_call(const Request& request) {
  return request.operands.size() > 1 || !request.operands.front().label.empty();
}

/// Cuts `data` into consecutive blocks, of rows[i] rows each.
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

/// Makes a block of each number, so that a back end can exchange the numbers themselves.
std::vector<ByteList> one_block_each(std::vector<std::int64_t>& numbers) {
  return blocks_of(numbers.data(), std::vector<std::int64_t>(numbers.size(), 1),
                   sizeof(std::int64_t));
}

}  // namespace

std::size_t group_rank_of(int rank, std::span<const int> ranks) {
  return static_cast<std::size_t>(std::lower_bound(ranks.begin(), ranks.end(), rank) -
                                  ranks.begin());
}

std::vector<std::int64_t> rows_per_rank(const Request& request, std::size_t group_size) {
  if (request.splits) return *request.splits;
  const auto rows = static_cast<std::size_t>(request.operands.front().input.shape.front());
  std::vector<std::int64_t> shares(group_size);
  for (std::size_t group_rank = 0; group_rank < group_size; ++group_rank) {
    shares[group_rank] = static_cast<std::int64_t>(share_of(rows, group_size, group_rank));
  }
  return shares;
}

Task shape_result(Backend& host, Operation& operation, std::size_t group_rank,
                  std::size_t group_size) {
  const Request& request = operation.request;
  const TensorView& input = request.operands.front().input;
  OperationResult& result = operation.result;
  std::vector<std::int64_t> rows_to = rows_per_rank(request, group_size);
  result.shape = input.shape;
  if (request.kind == Kind::kReducescatter) {
    result.shape.front() = rows_to[group_rank];
  } else {
    result.rows_from.assign(group_size, input.shape.front());
    const std::vector<ByteList> counts_in = one_block_each(result.rows_from);
    if (request.kind == Kind::kAllgather) {
      co_await host.allgather(counts_in[group_rank], counts_in);
    } else {
      const std::vector<ByteList> counts_out = one_block_each(rows_to);
      co_await host.alltoall(counts_out, counts_in);
    }
    result.shape.front() = std::reduce(result.rows_from.begin(), result.rows_from.end());
  }
  result.size = count_of(result.shape) * size_of(input.dtype);
}

Executor::Executor(Backend& backend, Workspace& workspace, std::vector<int> ranks, int rank,
                   FusionPolicy fusion)
    : backend_(&backend),
      workspace_(&workspace),
      ranks_(std::move(ranks)),
      group_rank_(group_rank_of(rank, ranks_)),
      fusion_(fusion) {}

Task Executor::run(std::span<Operation* const> operations) {
  list_parts(operations);
  const std::vector<Batch> batches = fuse(parts_, fusion_.threshold);
  for (const Batch& batch : batches) {
    const Part& first = parts_[batch.front()];
    for (const std::size_t index : batch) workspace_->begin(*sources_[index].operation);
    if (is_elementwise(first.kind)) {
      co_await run_elementwise(batch);
    } else if (sources_[batch.front()].operand != nullptr) {
      co_await run_with_result(*sources_[batch.front()].operation, first);
    }
    for (const std::size_t index : batch) {
      Operation& operation = *sources_[index].operation;
      if (--operation.unfinished_parts == 0) workspace_->end(operation);
    }
  }
}

void Executor::list_parts(std::span<Operation* const> operations) {
  parts_.clear();
  sources_.clear();
  for (Operation* operation : operations) {
    const Request& request = operation->request;
    const std::size_t first = parts_.size();
    for (const Operand& operand : request.operands) {
      if (!workspace_->holds(operand)) continue;
      Part part{request.kind, {}, request.root, bytes_of(operand.input)};
      if (reduces(request.kind)) {
        part.reduction = Reduction::of(operand.input.dtype, request.op, request.prescale,
                                       request.postscale, static_cast<int>(ranks_.size()));
        part.reduction.allows_half_sums = request.allows_half_sums;
      }
      if (fusion_.isolates_grouped_calls && is_grouped_call(request)) part.fusion_key = first + 1;
      parts_.push_back(part);
      sources_.push_back({operation, &operand});
    }
    if (parts_.size() == first) {
      // An empty part is never fused, so it ends after those before it, as a join must.
      parts_.emplace_back();
      sources_.push_back({operation, nullptr});
    }
    operation->unfinished_parts = parts_.size() - first;
  }
}

Task Executor::run_elementwise(const Batch& batch) {
  const Part& first = parts_[batch.front()];
  const bool sends = first.kind == Kind::kAllreduce || first.root == ranks_[group_rank_];
  ByteList input;
  ByteList output;
  std::vector<std::pair<Staged, const TensorView*>> staged;
  for (const std::size_t index : batch) {
    const Operand& operand = *sources_[index].operand;
    void* from = operand.input.data;
    void* to = operand.destination().data;
    if (!travels_in_memory_order(operand) ||
        (sources_[index].operation->needs_row_major && !is_row_major(operand.input))) {
      const TensorView& copy =
          staged.emplace_back(Staged(*workspace_, operand.input), &operand.destination())
              .first.view;
      if (sends) workspace_->copy(operand.input, copy);
      from = to = copy.data;
    }
    input.append(from, parts_[index].bytes);
    output.append(to, parts_[index].bytes);
  }

  if (first.kind == Kind::kAllreduce) {
    co_await backend_->allreduce(first.reduction, input, output);
  } else {
    co_await backend_->broadcast(sends ? input : output, group_rank_of(first.root, ranks_));
    if (sends) workspace_->copy(input, output);
  }
  for (const auto& copy : staged) workspace_->copy(copy.first.view, *copy.second);
}

Task Executor::run_with_result(Operation& operation, const Part& part) {
  const TensorView& tensor = operation.request.operands.front().input;
  std::optional<Staged> staged;
  if (!is_row_major(tensor)) workspace_->copy(tensor, staged.emplace(*workspace_, tensor).view);
  void* data = staged ? staged->view.data : tensor.data;
  const std::size_t row_bytes =
      count_of(std::span(tensor.shape).subspan(1)) * size_of(tensor.dtype);
  const OperationResult& result = operation.result;
  std::byte* const output = workspace_->memory_for_result(operation);

  const std::vector<ByteList> outgoing =
      blocks_of(data, rows_per_rank(operation.request, ranks_.size()), row_bytes);
  const std::vector<ByteList> incoming = blocks_of(output, result.rows_from, row_bytes);
  if (part.kind == Kind::kReducescatter) {
    const ByteList totals(output, result.size);
    co_await backend_->reducescatter(part.reduction, outgoing, totals);
  } else if (part.kind == Kind::kAllgather) {
    const ByteList input(data, part.bytes);
    co_await backend_->allgather(input, incoming);
  } else {
    co_await backend_->alltoall(outgoing, incoming);
  }
}

}  // namespace roundel
