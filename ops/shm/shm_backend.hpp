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
  [[nodiscard]] std::byte* cell(std::size_t from, std::size_t to, std::size_t age) const;
  /// Of the two cells that this member and `other` swap after each step, the one that is here.
  [[nodiscard]] std::byte* held_cell(std::size_t other, std::size_t step) const;

  std::shared_ptr<Lockstep> lockstep_;
  std::size_t me_;
  std::size_t group_size_;
  std::vector<const std::byte*> sources_;
};

}  // namespace roundel::shm
