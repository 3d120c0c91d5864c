#pragma once

#include <memory>

#include "ops/backend.hpp"
#include "ops/buffer.hpp"
#include "ops/tiered/hosts.hpp"

namespace roundel::tiered {

/// Collectives across hosts, composed so that a byte crosses the network once for each host and
/// not once for each rank. The members at one local index, one on each host, form a rail; those at
/// index 0 are the leaders. Backend's threading rule applies.
class TieredBackend final : public Backend {
 public:
  struct Tiers {
    std::unique_ptr<Backend> host;  // the members on this host
    std::unique_ptr<Backend> rail;  // null at a local index that some host lacks
    std::unique_ptr<Backend> all;   // every member, directly
  };

  /// Reductions hold about `chunk` bytes of partial totals at a time.
  TieredBackend(Hosts hosts, std::size_t group_rank, Tiers tiers, std::size_t chunk);

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                     const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, std::span<const ByteList> blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  [[nodiscard]] bool is_leader() const { return local_index_ == 0; }
  /// Of one list for each member, those of this host's members.
  [[nodiscard]] std::vector<ByteList> local_part(std::span<const ByteList> lists) const;
  /// Of one list for each member, each host's joined into one.
  [[nodiscard]] std::vector<ByteList> joined_by_host(std::span<const ByteList> lists) const;

  Hosts hosts_;
  std::size_t host_;
  std::size_t local_index_;
  std::size_t local_size_;
  std::size_t rails_;
  Tiers tiers_;
  std::size_t chunk_;
  Buffer partials_;
  Buffer totals_;
};

}  // namespace roundel::tiered
