#include "runtime/execution/executor.hpp"

#include "runtime/execution/batch_blocks.hpp"

namespace roundel {
namespace {

/// Whether the request is a grouped call. One labelled tensor counts too, as in a bucket of one.
bool is_grouped_call(const Request& request) {
  const std::vector<Operand>& operands = request.operands;
  return operands.size() > 1 || (!operands.empty() && !operands.front().label.empty());
}

/// What an operand counts for against the fusion threshold, which must be the same on every rank.
std::size_t agreed_bytes(const Operation& operation, const Operand& operand) {
  const Request& request = operation.request;
  if (request.kind == Kind::kAllgather) {
    return request.has_outputs ? bytes_of(operand.destination()) : operation.result.size;
  }
  // No two ranks need send as much in an uneven alltoall. It needs no fusion buffer either.
  const bool is_uneven =
      request.kind == Kind::kAlltoall && (!request.has_outputs || has_peers(request));
  return is_uneven ? 0 : bytes_of(operand.input);
}

}  // namespace

Executor::Executor(Backend& backend, Workspace& workspace, std::vector<int> ranks, int rank,
                   FusionPolicy fusion)
    : backend_(&backend),
      workspace_(&workspace),
      ranks_(std::move(ranks)),
      group_rank_(group_rank_of(rank, ranks_)),
      fusion_(fusion) {}

Task Executor::run(std::span<Operation* const> operations) {
  list_parts(operations);
  std::size_t group_key = 0;
  for (const Batch& batch : fuser_.fuse(parts_, fusion_.threshold)) {
    const Part& first = parts_[batch.front()];
    const std::size_t key = reduces(first.kind) ? first.fusion_key : 0;
    if (std::exchange(group_key, key) != key) co_await backend_->end_group();
    for (const std::size_t index : batch) workspace_->begin(*sources_[index].operation);
    if (is_elementwise(first.kind)) {
      co_await run_elementwise(batch);
    } else {
      co_await run_in_blocks(batch);
    }
    for (const std::size_t index : batch) {
      Operation& operation = *sources_[index].operation;
      if (--operation.unfinished_parts == 0) workspace_->end(operation);
    }
  }
  for (Operation* operation : without_parts_) {
    workspace_->begin(*operation);
    workspace_->end(*operation);
  }
}

void Executor::list_parts(std::span<Operation* const> operations) {
  parts_.clear();
  sources_.clear();
  without_parts_.clear();
  for (Operation* operation : operations) {
    const Request& request = operation->request;
    const std::span<const Operand> operands = request.operands;
    const std::size_t first = parts_.size();
    const bool is_isolated = fusion_.isolates_grouped_calls && is_grouped_call(request);
    // Operands that each belong to a peer stay in one part, so that every rank has data in the call
    // that moves them.
    const std::size_t step = has_peers(request) ? operands.size() : 1;
    for (std::size_t index = 0; index < operands.size(); index += step) {
      add_part(*operation, operands.subspan(index, step), is_isolated ? first + 1 : 0);
    }
    operation->unfinished_parts = parts_.size() - first;
    if (operation->unfinished_parts == 0) without_parts_.push_back(operation);
  }
}

void Executor::add_part(Operation& operation, std::span<const Operand> operands,
                        std::size_t fusion_key) {
  const Request& request = operation.request;
  Part part{request.kind, {}, request.root, 0, fusion_key};
  bool has_tensors = false;
  for (const Operand& operand : operands) {
    if (!workspace_->holds(operand)) continue;
    has_tensors = true;
    part.bytes += agreed_bytes(operation, operand);
  }
  if (!has_tensors) return;
  if (request.kind != Kind::kBroadcast) part.root = 0;
  if (reduces(request.kind)) {
    part.reduction = Reduction::of(operands.front().input.dtype, request.op, request.prescale,
                                   request.postscale, static_cast<int>(ranks_.size()));
    part.reduction.allows_half_sums = request.allows_half_sums;
  }
  parts_.push_back(part);
  sources_.push_back({&operation, operands});
}

Task Executor::run_elementwise(const Batch& batch) {
  const Part& first = parts_[batch.front()];
  const bool sends = first.kind == Kind::kAllreduce || first.root == ranks_[group_rank_];
  input_.clear();
  output_.clear();
  std::vector<std::pair<RowMajorCopy, const TensorView*>> copies;
  for (const std::size_t index : batch) {
    const Operand& operand = sources_[index].operands.front();
    void* from = operand.input.data;
    void* to = operand.destination().data;
    if (!travels_as_it_lies(*sources_[index].operation, operand)) {
      const TensorView& copy =
          copies.emplace_back(RowMajorCopy(*workspace_, operand.input), &operand.destination())
              .first.view;
      if (sends) workspace_->copy(operand.input, copy);
      from = to = copy.data;
    }
    input_.append(from, parts_[index].bytes);
    output_.append(to, parts_[index].bytes);
  }

  if (first.kind == Kind::kAllreduce) {
    co_await backend_->allreduce(first.reduction, input_, output_);
  } else {
    co_await backend_->broadcast(sends ? input_ : output_, group_rank_of(first.root, ranks_));
    if (sends) workspace_->write_back(input_, output_);
  }
  for (const auto& copy : copies) workspace_->write_back(copy.first.view, *copy.second);
}

Task Executor::run_in_blocks(const Batch& batch) {
  const Part& first = parts_[batch.front()];
  BatchBlocks blocks(*workspace_, ranks_, group_rank_);
  for (const std::size_t index : batch) {
    blocks.add(*sources_[index].operation, sources_[index].operands);
  }
  const bool is_one_array =
      batch.size() == 1 && !has_peers(sources_[batch.front()].operation->request);
  if (first.kind == Kind::kReducescatter) {
    const Blocks terms(blocks.outgoing(), is_one_array);
    co_await backend_->reducescatter(first.reduction, terms, blocks.incoming()[group_rank_]);
  } else if (first.kind == Kind::kAllgather) {
    const Blocks gathered(blocks.incoming(), is_one_array);
    co_await backend_->allgather(blocks.outgoing()[group_rank_], gathered);
  } else {
    co_await backend_->alltoall(blocks.outgoing(), blocks.incoming());
  }
  blocks.write_back();
}

}  // namespace roundel
