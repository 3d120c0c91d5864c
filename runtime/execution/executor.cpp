#include "runtime/execution/executor.hpp"

#include "runtime/execution/results.hpp"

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
bool is_group(const Request& request) {
  return request.operands.size() > 1 || !request.operands.front().label.empty();
}

}  // namespace

std::size_t group_rank_of(int rank, std::span<const int> ranks) {
  return static_cast<std::size_t>(std::lower_bound(ranks.begin(), ranks.end(), rank) -
                                  ranks.begin());
}

Executor::Executor(Backend& backend, Workspace& workspace, std::vector<int> ranks, int rank,
                   FusionPolicy fusion)
    : backend_(&backend),
      workspace_(&workspace),
      ranks_(std::move(ranks)),
      me_(group_rank_of(rank, ranks_)),
      fusion_(fusion) {}

Task Executor::run(std::span<Operation* const> operations) {
  list_parts(operations);
  const std::vector<Batch> batches = fuse(parts_, fusion_.threshold);
  for (const Batch& batch : batches) {
    const Part& first = parts_[batch.front()];
    for (const std::size_t index : batch) workspace_->begin(*origins_[index].operation);
    if (is_elementwise(first.kind)) {
      co_await run_elementwise(batch);
    } else if (origins_[batch.front()].operand != nullptr) {
      co_await run_by_rows(*origins_[batch.front()].operation, first);
    }
    for (const std::size_t index : batch) {
      Operation& operation = *origins_[index].operation;
      if (--operation.unfinished_parts == 0) workspace_->end(operation);
    }
  }
}

void Executor::list_parts(std::span<Operation* const> operations) {
  parts_.clear();
  origins_.clear();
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
      if (fusion_.isolates_grouped_calls && is_group(request)) part.group = first + 1;
      parts_.push_back(part);
      origins_.push_back({operation, &operand});
    }
    if (parts_.size() == first) {
      // An empty part is never fused, so it ends after those before it, as a join must.
      parts_.emplace_back();
      origins_.push_back({operation, nullptr});
    }
    operation->unfinished_parts = parts_.size() - first;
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

Task Executor::run_by_rows(Operation& operation, const Part& part) {
  const TensorView& tensor = operation.request.operands.front().input;
  std::optional<Staged> staged;
  if (!is_row_major(tensor)) workspace_->copy(tensor, staged.emplace(*workspace_, tensor).view);
  void* data = staged ? staged->view.data : tensor.data;
  const std::size_t row_bytes =
      count_of(std::span(tensor.shape).subspan(1)) * size_of(tensor.dtype);
  const Result& result = operation.result;
  std::byte* const output = workspace_->memory_for_result(operation);

  const std::vector<ByteList> outgoing =
      blocks_of(data, rows_for_members(operation.request, ranks_.size()), row_bytes);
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
