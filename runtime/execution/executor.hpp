// Executes ready operations: fuses their tensors, and calls a back end.
#pragma once

#include "ops/backend.hpp"
#include "runtime/execution/fusion.hpp"
#include "runtime/execution/result_sizes.hpp"
#include "runtime/execution/workspace.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// The settings of tensor fusion.
struct FusionPolicy {
  std::size_t threshold;  // the largest batch, in bytes
  /// Whether the tensors of a grouped call fuse only with each other. If it reduces them, it also
  /// gets a Backend::end_group() on either side.
  bool isolates_grouped_calls = false;
};

/// Runs a process set's ready operations on a back end. It handles only the tensors that are in its
/// workspace: those of the host, or those of the GPU. Backend's threading rule applies.
class Executor {
 public:
  /// `ranks` are the set's members, sorted.
  Executor(Backend& backend, Workspace& workspace, std::vector<int> ranks, int rank,
           FusionPolicy fusion);

  /// Every member must pass the same operations in the same order, after shape_result().
  /// Workspace::end() is called for each, and last for those that have no tensor in this workspace.
  /// So a barrier or a join ends after the other operations of its round.
  Task run(std::span<Operation* const> operations);

 private:
  /// The operation and the tensors that a Part was made from.
  struct PartSource {
    Operation* operation;
    std::span<const Operand> operands;  // some may be in the other workspace
  };

  void list_parts(std::span<Operation* const> operations);
  void add_part(Operation& operation, std::span<const Operand> operands, std::size_t fusion_key);
  Task run_elementwise(const Batch& batch);
  Task run_in_blocks(const Batch& batch);

  Backend* backend_;
  Workspace* workspace_;
  std::vector<int> ranks_;
  std::size_t group_rank_;
  FusionPolicy fusion_;

  // These are members so that a recurring operation allocates no lists.
  std::vector<Part> parts_;
  std::vector<PartSource> sources_;  // by part
  std::vector<Operation*> without_parts_;
  Fuser fuser_;
  ByteList input_;
  ByteList output_;
};

}  // namespace roundel
