// The back end for ranks that share memory.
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
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, Blocks blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  Task allreduce_one_shot(Reduction reduction, const ByteList& input, const ByteList& output);
  Task allreduce_two_shot(Reduction reduction, const ByteList& input, const ByteList& output);
  /// The slice of rank `from`'s buffer that is set aside for rank `to`.
  [[nodiscard]] std::byte* peer_slice(std::size_t from, std::size_t to,
                                      std::size_t turns_ago) const;
  /// This rank and `other` have one peer slice each for the other, and swap the two at every
  /// barrier. Returns the one that this rank may use in `phase`.
  [[nodiscard]] std::byte* held_slice(std::size_t other, std::size_t phase) const;

  std::shared_ptr<Lockstep> lockstep_;
  std::size_t me_;
  std::size_t group_size_;
  std::vector<const std::byte*> sources_;
};

}  // namespace roundel::shm
