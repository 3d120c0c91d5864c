// The back end for a group that spans hosts, with several ranks on at least one of them.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "ops/backend.hpp"
#include "ops/buffer.hpp"
#include "ops/net/rail.hpp"
#include "ops/tiered/hosts.hpp"

namespace roundel::tiered {

/// Hierarchical collectives, composed so that a byte crosses the network once for each host and not
/// once for each rank. Each *rail* has one rank of every host, and carries a share of the data: see
/// Hosts::rail(). Backend's threading rule applies.
class TieredBackend final : public Backend {
 public:
  /// The back ends of the groups that this rank belongs to.
  struct Tiers {
    std::unique_ptr<Backend> host;                  // the ranks on this host
    std::vector<std::unique_ptr<net::Rail>> rails;  // null for those that this rank is not on
    std::unique_ptr<Backend> all;                   // the whole group, with no hierarchy
  };

  /// A rail carries about `chunk` bytes at a time.
  TieredBackend(Hosts hosts, std::size_t group_rank, Tiers tiers, std::size_t chunk);

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, Blocks blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  using Lists = std::vector<ByteList>;

  /// What a collective does with one *window* of its data, given that window's number.
  struct Stages {
    std::function<Task(std::size_t window)> before{};  // in the host, if anything
    std::function<net::SlicePipeline*(std::size_t window, std::size_t rail)> across{};
    std::function<Task(std::size_t window)> after{};  // in the host, if anything
  };

  Task overlap(const Stages& stages, std::size_t windows, std::size_t rails);
  Task cross_on_own_rails(const Stages& stages, std::size_t window, std::size_t rails);
  [[nodiscard]] std::size_t rails_for(std::size_t bytes) const;
  [[nodiscard]] std::size_t windows_for(std::size_t bytes, std::size_t rails) const;

  /// Given a list for each rail, sums this host's terms into partial totals on that rail's rank.
  Task reduce_in_host(Reduction reduction, Lists by_rail, std::size_t window);
  /// Given a list for each rail, copies each from that rail's rank to the others on this host.
  Task gather_in_host(Lists by_rail);
  /// The partial totals that reduce_in_host() has left for one of this rank's rails.
  [[nodiscard]] const ByteList& partial(std::size_t window, std::size_t rail) const {
    return partials_[window % partials_.size()].by_rail[rail];
  }

  /// A window of each block that a rail carries, by host.
  [[nodiscard]] Lists blocks_on(std::size_t rail, Blocks blocks, std::size_t window,
                                std::size_t windows, std::size_t element) const;
  /// The same for each rail, with its hosts' blocks concatenated.
  [[nodiscard]] Lists blocks_by_rail(Blocks blocks, std::size_t window, std::size_t windows,
                                     std::size_t element) const;
  /// Given a list for each rail, returns for each rank on this host those of its rails.
  [[nodiscard]] Lists by_local_rank(const Lists& by_rail) const;
  /// Given a list for each group rank, returns those of the ranks on this host.
  [[nodiscard]] Lists local_part(std::span<const ByteList> lists) const;

  /// This rank's partial totals of one window.
  struct Partials {
    Buffer buffer;
    Lists by_rail;
  };

  Hosts hosts_;
  std::size_t host_;
  std::size_t local_index_;
  std::size_t local_size_;
  std::size_t largest_host_;  // in ranks, which is also the number of rails
  std::size_t chunk_;
  std::array<Partials, 2> partials_;  // one is being summed while the other crosses the network
  Tiers tiers_;
};

}  // namespace roundel::tiered
