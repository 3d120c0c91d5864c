// Adds Adasum to any back end for host memory.
#pragma once

#include "ops/backend.hpp"
#include "ops/tiered/hosts.hpp"

namespace roundel::adasum {

/// A back end that implements the Adasum allreduce, and forwards every other call to an inner back
/// end. Adasum treats its whole list as one tensor. Backend's threading rule applies.
class AdasumBackend final : public Backend {
 public:
  /// `subgroups` has a number for each group rank. Ranks with equal numbers form a subgroup, whose
  /// tensors are averaged before Adasum combines the subgroups.
  AdasumBackend(Backend& inner, std::size_t group_rank, std::span<const int> subgroups)
      : inner_(&inner), group_rank_(group_rank), subgroups_(subgroups) {}

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override {
    return reduction.combine == Combine::kAdasum ? adasum(reduction, input, output)
                                                 : inner_->allreduce(reduction, input, output);
  }
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override {
    return inner_->reducescatter(reduction, blocks, output);
  }
  Task broadcast(const ByteList& data, std::size_t root) override {
    return inner_->broadcast(data, root);
  }
  Task allgather(const ByteList& input, Blocks blocks) override {
    return inner_->allgather(input, blocks);
  }
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override {
    return inner_->alltoall(outgoing, incoming);
  }

 private:
  using Slices = std::vector<std::span<std::byte>>;

  Task adasum(Reduction reduction, const ByteList& input, const ByteList& output);
  [[nodiscard]] Slices average_subgroups(const Reduction& reduction, const Slices& slices) const;
  /// Does one level of the tree, which halves the number of slices.
  Task combine_neighbours(DType dtype, Slices& slices);

  Backend* inner_;
  std::size_t group_rank_;
  tiered::Hosts subgroups_;
};

}  // namespace roundel::adasum
