// The back end for a group that spans hosts, with several ranks on at least one of them.
#pragma once

#include <memory>

#include "ops/backend.hpp"
#include "ops/buffer.hpp"
#include "ops/tiered/hosts.hpp"

namespace roundel::tiered {

/// Hierarchical collectives, composed so that a byte crosses the network once for each host and not
/// once for each rank. The ranks with the same local index, one on each host, form a *rail*. Those
/// at index 0 are their hosts' *leaders*. Backend's threading rule applies.
class TieredBackend final : public Backend {
 public:
  /// The back ends of the groups that this rank belongs to.
  struct Tiers {
    std::unique_ptr<Backend> host;  // the ranks on this host
    std::unique_ptr<Backend> rail;  // this rank's rail, or null if some host has no rank on it
    std::unique_ptr<Backend> all;   // the whole group, with no hierarchy
  };

  /// Reductions hold about `chunk` bytes of partial totals at a time.
  TieredBackend(Hosts hosts, std::size_t group_rank, Tiers tiers, std::size_t chunk);

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, Blocks blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  [[nodiscard]] bool is_leader() const { return local_index_ == 0; }
  /// Given one list for each group rank, returns the lists of the ranks on this host.
  [[nodiscard]] std::vector<ByteList> local_part(std::span<const ByteList> lists) const;
  /// Given one list for each group rank, returns for each host its ranks' lists, concatenated.
  [[nodiscard]] std::vector<ByteList> concatenate_by_host(std::span<const ByteList> lists) const;

  Hosts hosts_;
  std::size_t host_;
  std::size_t local_index_;
  std::size_t local_size_;
  std::size_t largest_host_;  // in ranks
  std::size_t rails_;
  Tiers tiers_;
  std::size_t chunk_;
  Buffer partials_;
  Buffer totals_;
};

}  // namespace roundel::tiered
