// The back end for ranks that share no memory.
#pragma once

#include "ops/backend.hpp"
#include "ops/buffer.hpp"
#include "ops/net/peers.hpp"

namespace roundel::net {

/// Collectives over point-to-point messages. MPI's own reductions are not used: they have no half
/// types, count in `int` and choose their order of summation by size. Backend's threading rule
/// applies. allreduce() and reducescatter() may convert between types.
class NetBackend final : public Backend {
 public:
  /// About `chunk` bytes are in flight in each direction at a time.
  NetBackend(Peers peers, std::size_t chunk);

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, Blocks blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  /// Whether sending `bytes` to every peer costs less than a second phase of messages.
  [[nodiscard]] bool is_small(std::size_t bytes) const;
  /// A contiguous buffer for the slice at `offset` of `list`. That is the list's own memory if the
  /// slice is contiguous there, and otherwise the part of `scratch` that is for `group_rank`.
  std::span<std::byte> buffer_of(const ByteList& list, std::size_t offset, Buffer& scratch,
                                 std::size_t group_rank) const;
  void send_slices(std::span<const ByteList> blocks, std::size_t offset);

  Peers peers_;
  std::size_t me_;
  std::size_t group_size_;
  std::size_t slice_;  // the longest message
  Buffer send_scratch_;
  Buffer receive_scratch_;
};

}  // namespace roundel::net
