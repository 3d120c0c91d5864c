#pragma once

#include "ops/backend.hpp"
#include "ops/shm/lockstep.hpp"

namespace roundel::shm {

/// Collectives among the ranks of one host. Backend's threading rule applies.
/// Only reducescatter() may convert between types.
class ShmBackend final : public Backend {
 public:
  explicit ShmBackend(std::shared_ptr<Lockstep> lockstep);

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                     const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, std::span<const ByteList> blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  Task allreduce_whole(Reduction reduction, const ByteList& input, const ByteList& output);
  Task allreduce_sliced(Reduction reduction, const ByteList& input, const ByteList& output);
  /// Puts the slice at `offset` of each other member's block into this step's slot.
  void stage_slices(std::span<const ByteList> blocks, std::size_t offset);
  /// What each member staged at `offset` of its slot in the last step.
  std::span<const std::byte*> staged_at(std::size_t offset);

  std::shared_ptr<Lockstep> lockstep_;
  std::size_t me_;
  std::size_t members_;
  std::vector<const std::byte*> sources_;
};

}  // namespace roundel::shm
