// Turns agreed operations into calls of a back end.
#pragma once

#include "ops/backend.hpp"
#include "runtime/execution/fusion.hpp"
#include "runtime/execution/workspace.hpp"

namespace roundel {

struct FusionPolicy {
  std::size_t threshold;
  /// Whether the tensors of a group fuse only with each other.
  bool isolates_grouped_calls = false;
};

/// The place of `rank` among `ranks`, which are sorted.
std::size_t group_rank_of(int rank, std::span<const int> ranks);

/// Serves the tensors of one process set that are in one workspace. Backend's threading rule
/// applies.
class Executor {
 public:
  /// `ranks` are the set's members, sorted.
  Executor(Backend& backend, Workspace& workspace, std::vector<int> ranks, int rank,
           FusionPolicy fusion);

  /// Every member passes the same operations in the same order, after shape_result(). Each is
  /// ended in the workspace, even if it has no tensor there.
  Task run(std::span<Operation* const> operations);

 private:
  struct Origin {
    Operation* operation;
    const Operand* operand;  // null for an operation that has none
  };

  void list_parts(std::span<Operation* const> operations);
  Task run_elementwise(const Batch& batch);
  Task run_by_rows(Operation& operation, const Part& part);

  Backend* backend_;
  Workspace* workspace_;
  std::vector<int> ranks_;
  std::size_t me_;
  FusionPolicy fusion_;
  std::vector<Part> parts_;
  std::vector<Origin> origins_;  // by part
};

}  // namespace roundel
