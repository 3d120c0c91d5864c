// Maps the tensors of fused allgathers, alltoalls or reducescatters to a back end's blocks.
#pragma once

#include "runtime/execution/workspace.hpp"

namespace roundel {

/// What one batch sends to and receives from each group rank. The lists point at the tensors' own
/// memory. Only a tensor that is not contiguous, or an input that would be overwritten before it
/// has been sent, is replaced by a temporary copy. One thread at a time.
class BatchBlocks {
 public:
  /// `ranks` are the set's members, sorted. They and the workspace must outlive this object.
  BatchBlocks(Workspace& workspace, std::span<const int> ranks, std::size_t group_rank);

  /// Adds those of the operation's `operands` that are in the workspace. Call it after
  /// shape_result().
  void add(Operation& operation, std::span<const Operand> operands);
  /// Copies temporary results to their outputs. Call it once the back end is done.
  void write_back() const;

  /// By group rank. An allgather's input, and a reducescatter's result, are at this rank's index.
  [[nodiscard]] const std::vector<ByteList>& outgoing() const { return outgoing_; }
  [[nodiscard]] const std::vector<ByteList>& incoming() const { return incoming_; }

 private:
  /// The memory of an output that the back end may write directly.
  struct Written {
    const Operand* operand;
    std::uintptr_t begin;
    std::uintptr_t end;
  };

  void add_block(const Operation& operation, const Operand& operand);
  void add_rows(Operation& operation, const Operand& operand);
  /// The bytes to send. `is_in_place` says that the operand's own output overlaps them only where
  /// this rank's block stays as it is, which back ends allow.
  std::byte* source_of(const Operand& operand, bool needs_row_major, bool is_in_place);
  std::byte* target_of(const TensorView& output, bool needs_row_major);

  Workspace* workspace_;
  std::span<const int> ranks_;
  std::size_t me_;
  std::vector<ByteList> outgoing_;
  std::vector<ByteList> incoming_;
  std::vector<Written> written_;
  std::vector<RowMajorCopy> sources_;
  std::vector<std::pair<RowMajorCopy, const TensorView*>> targets_;
};

}  // namespace roundel
