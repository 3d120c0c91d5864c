#include "runtime/execution/batch_blocks.hpp"

#include <numeric>

#include "runtime/execution/result_sizes.hpp"

namespace roundel {
namespace {

std::uintptr_t start_of(const TensorView& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data);
}

/// Cuts `data` into consecutive parts of rows[i] rows, and appends part i to blocks[i].
void append_rows(std::byte* data, std::span<const std::int64_t> rows, std::size_t row_bytes,
                 std::vector<ByteList>& blocks) {
  for (std::size_t group_rank = 0; group_rank < rows.size(); ++group_rank) {
    const std::size_t size = static_cast<std::size_t>(rows[group_rank]) * row_bytes;
    blocks[group_rank].append(data, size);
    data += size;
  }
}

}  // namespace

BatchBlocks::BatchBlocks(Workspace& workspace, std::span<const int> ranks, std::size_t group_rank)
    : workspace_(&workspace),
      ranks_(ranks),
      me_(group_rank),
      outgoing_(ranks.size()),
      incoming_(ranks.size()) {}

void BatchBlocks::add(Operation& operation, std::span<const Operand> operands) {
  written_.clear();
  for (const Operand& operand : operands) {
    if (!operand.output || !is_dense(*operand.output)) continue;
    const std::uintptr_t begin = start_of(*operand.output);
    written_.push_back({&operand, begin, begin + bytes_of(*operand.output)});
  }
  for (const Operand& operand : operands) {
    if (!workspace_->holds(operand)) continue;
    if (operand.peer == kNoPeer) {
      add_rows(operation, operand);
    } else {
      add_block(operation, operand);
    }
  }
}

void BatchBlocks::write_back() const {
  for (const auto& [copy, output] : targets_) workspace_->write_back(copy.view, *output);
}

void BatchBlocks::add_block(const Operation& operation, const Operand& operand) {
  const Kind kind = operation.request.kind;
  const std::size_t peer = group_rank_of(operand.peer, ranks_);
  const TensorView& output = operand.destination();
  const bool needs_row_major = kind != Kind::kAllgather || !travels_as_it_lies(operation, operand);
  if (kind != Kind::kAllgather || peer == me_) {
    const bool is_in_place = peer == me_ && output.data == operand.input.data;
    outgoing_[peer].append(source_of(operand, needs_row_major, is_in_place),
                           bytes_of(operand.input));
  }
  if (kind != Kind::kReducescatter || peer == me_) {
    incoming_[peer].append(target_of(output, needs_row_major), bytes_of(output));
  }
}

void BatchBlocks::add_rows(Operation& operation, const Operand& operand) {
  const Request& request = operation.request;
  const TensorView& input = operand.input;
  const std::size_t row_bytes = count_of(std::span(input.shape).subspan(1)) * size_of(input.dtype);
  const std::vector<std::int64_t> rows = request.kind == Kind::kAllgather
                                             ? std::vector(ranks_.size(), input.shape.front())
                                             : rows_per_rank(request, operand, ranks_.size());
  // Where this rank's block starts in the larger of the two tensors.
  const std::span<const std::int64_t> before = std::span(rows).first(me_);
  const std::size_t offset =
      static_cast<std::size_t>(std::reduce(before.begin(), before.end())) * row_bytes;
  const std::uintptr_t output = start_of(operand.destination());
  const bool is_in_place =
      (request.kind == Kind::kAllgather && start_of(input) == output + offset) ||
      (request.kind == Kind::kReducescatter && output == start_of(input) + offset);

  std::byte* const source = source_of(operand, true, is_in_place);
  std::byte* target = nullptr;
  if (!request.has_outputs) {
    target = workspace_->memory_for_result(operation);
  } else {
    // Only an identity contribution to a reducescatter lacks its output, and nobody reads it.
    target = operand.output ? target_of(*operand.output, true) : source + offset;
  }
  if (request.kind == Kind::kAllgather) {
    outgoing_[me_].append(source, bytes_of(input));
  } else {
    append_rows(source, rows, row_bytes, outgoing_);
  }
  if (request.kind == Kind::kReducescatter) {
    incoming_[me_].append(target, static_cast<std::size_t>(rows[me_]) * row_bytes);
  } else {
    append_rows(target, request.has_outputs ? rows : operation.result.rows_from, row_bytes,
                incoming_);
  }
}

std::byte* BatchBlocks::source_of(const Operand& operand, bool needs_row_major, bool is_in_place) {
  const TensorView& input = operand.input;
  const std::size_t size = bytes_of(input);
  const bool is_rearranged = needs_row_major && !is_row_major(input);
  const auto overwrites = [&](const Written& written) {
    if (is_in_place && written.operand == &operand) return false;
    return std::max(written.begin, start_of(input)) < std::min(written.end, start_of(input) + size);
  };
  if (!is_rearranged && std::ranges::none_of(written_, overwrites)) {
    return static_cast<std::byte*>(input.data);
  }
  const RowMajorCopy& copy = sources_.emplace_back(*workspace_, input);
  if (is_rearranged) {
    workspace_->copy(input, copy.view);
  } else {
    workspace_->copy(ByteList(input.data, size), ByteList(copy.memory.get(), size));
  }
  return copy.memory.get();
}

std::byte* BatchBlocks::target_of(const TensorView& output, bool needs_row_major) {
  if (!needs_row_major || is_row_major(output)) return static_cast<std::byte*>(output.data);
  return targets_.emplace_back(RowMajorCopy(*workspace_, output), &output).first.memory.get();
}

}  // namespace roundel
