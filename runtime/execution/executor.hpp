// Executes ready operations: sizes their results, fuses their tensors, and calls a back end.
#pragma once

#include "ops/backend.hpp"
#include "runtime/execution/fusion.hpp"
#include "runtime/execution/workspace.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// The settings of tensor fusion.
struct FusionPolicy {
  std::size_t threshold;  // the largest batch, in bytes
  /// Whether the tensors of a grouped call fuse only with each other.
  bool isolates_grouped_calls = false;
};

/// The index of the global rank `rank` in `ranks`, which are sorted.
std::size_t group_rank_of(int rank, std::span<const int> ranks);

/// How many rows of an alltoall's or a reducescatter's input go to each group rank.
std::vector<std::int64_t> rows_per_rank(const Request& request, std::size_t group_size);

/// Fills in everything in `operation.result` but the data. It is collective, because the ranks
/// exchange their row counts here. Those are left out of signatures, so that they can change
/// without a cache miss.
Task shape_result(Backend& host, Operation& operation, std::size_t group_rank,
                  std::size_t group_size);

/// Runs a process set's ready operations on a back end. It handles only the tensors that are in its
/// workspace: those of the host, or those of the GPU. Backend's threading rule applies.
class Executor {
 public:
  /// `ranks` are the set's members, sorted.
  Executor(Backend& backend, Workspace& workspace, std::vector<int> ranks, int rank,
           FusionPolicy fusion);

  /// Every member must pass the same operations in the same order, after shape_result().
  /// Workspace::end() is called for each, even for one that has no tensor in this workspace.
  Task run(std::span<Operation* const> operations);

 private:
  /// The operation and the tensor that a Part was made from.
  struct PartSource {
    Operation* operation;
    const Operand* operand;  // null for an operation that has none
  };

  void list_parts(std::span<Operation* const> operations);
  Task run_elementwise(const Batch& batch);
  Task run_with_result(Operation& operation, const Part& part);

  Backend* backend_;
  Workspace* workspace_;
  std::vector<int> ranks_;
  std::size_t group_rank_;
  FusionPolicy fusion_;
  std::vector<Part> parts_;
  std::vector<PartSource> sources_;  // by part
};

}  // namespace roundel
