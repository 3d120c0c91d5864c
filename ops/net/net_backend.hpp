// The back end for ranks that share no memory.
#pragma once

#include "ops/backend.hpp"
#include "ops/net/rail.hpp"

namespace roundel::net {

/// Collectives over point-to-point messages. All but alltoall() are those of one Rail. Backend's
/// threading rule applies. allreduce() and reducescatter() may convert between types.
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
  std::size_t me_;
  std::size_t members_;
  std::size_t chunk_;
  Rail rail_;
  ListTransfers direct_;
};

}  // namespace roundel::net
