#include "runtime/link.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <system_error>

#include "ops/net/net_backend.hpp"
#include "ops/net/tree_channel.hpp"
#include "ops/shm/shm_backend.hpp"
#include "ops/tiered/tiered_backend.hpp"
#include "ops/tiered/tiered_channel.hpp"

namespace roundel {
namespace {

std::vector<int> on_this_host(const Site& site, const std::vector<int>& ranks) {
  std::vector<int> local;
  std::set_intersection(ranks.begin(), ranks.end(), site.local_ranks.begin(),
                        site.local_ranks.end(), std::back_inserter(local));
  return local;
}

/// The pieces that a Link is assembled from.
struct Builder {
  const Site& site;
  int process_set;
  const std::vector<int>& ranks;

  [[nodiscard]] net::Peers peers(std::vector<int> group, Purpose purpose) const {
    return {*site.transport, std::move(group), tag_for(process_set, purpose)};
  }
  [[nodiscard]] std::unique_ptr<Channel> tree(std::vector<int> group, Purpose purpose) const {
    return std::make_unique<net::TreeChannel>(peers(std::move(group), purpose));
  }
  [[nodiscard]] std::unique_ptr<Backend> direct(std::vector<int> group, Purpose purpose) const {
    return std::make_unique<net::NetBackend>(peers(std::move(group), purpose),
                                             site.settings.mpi_chunk_size);
  }

  [[nodiscard]] std::shared_ptr<shm::Lockstep> lockstep(
      const shm::Board& board, std::shared_ptr<shm::Segment> segment) const {
    std::vector<shm::Doorbell*> bells;
    std::size_t me = 0;
    for (const int rank : on_this_host(site, ranks)) {
      if (rank == site.placement.rank) me = bells.size();
      bells.push_back(&board.bell(site.local_rank_of(rank).value_or(0)));
    }
    return std::make_shared<shm::Lockstep>(std::move(segment), me, std::move(bells),
                                           site.settings.shm_chunk_size);
  }

  [[nodiscard]] Link through_mpi() const {
    return {tree(ranks, Purpose::kVotes), direct(ranks, Purpose::kData), ranks.size() > 1,
            ranks.size() > 1 ? "MPI" : "no transport"};
  }

  static Link through_memory(const std::shared_ptr<shm::Lockstep>& host) {
    return {std::make_unique<shm::ShmChannel>(host), std::make_unique<shm::ShmBackend>(host), false,
            "shared memory"};
  }

  [[nodiscard]] Link through_both(const std::shared_ptr<shm::Lockstep>& host,
                                  const tiered::Hosts& layout) const {
    std::vector<int> rail;
    for (const std::size_t member : layout.members_at(host->member())) {
      rail.push_back(ranks[member]);
    }
    tiered::TieredBackend::Tiers tiers{
        std::make_unique<shm::ShmBackend>(host),
        host->member() < layout.fewest_members() ? direct(rail, Purpose::kRailData) : nullptr,
        direct(ranks, Purpose::kData)};
    const std::size_t me = peers(ranks, Purpose::kData).member();
    return {std::make_unique<tiered::TieredChannel>(
                host, host->member() == 0 ? tree(rail, Purpose::kLeaderVotes) : nullptr),
            std::make_unique<tiered::TieredBackend>(layout, me, std::move(tiers),
                                                    site.settings.mpi_chunk_size),
            true, "shared memory within hosts and MPI between them"};
  }
};

/// Ends once all members have come. One that had another list would map a segment of another size.
Task call_the_roll(const Builder& build) {
  const std::string members = RankSet::of(build.ranks).describe();
  const std::size_t own = std::hash<std::string>()(fmt::format("{}", fmt::join(build.ranks, " ")));
  std::size_t firsts = own;
  const auto message = std::as_writable_bytes(std::span(&firsts, 1));
  net::Peers peers = build.peers(build.ranks, Purpose::kSegment);
  if (peers.member() == 0) {
    for (std::size_t other = 1; other < peers.members(); ++other) peers.send(other, message);
  } else {
    peers.receive(0, message);
  }
  co_await peers.finish();
  if (firsts != own) {
    throw CollectiveError(
        fmt::format("rank {} is making a group of {}, but rank {} one with other members. All must "
                    "pass the same ranks, and make their groups in the same order",
                    build.site.placement.rank, members, build.ranks.front()));
  }
  Claims nothing;
  const std::unique_ptr<Channel> everyone = build.tree(build.ranks, Purpose::kVotes);
  co_await everyone->exchange(nothing);
}

}  // namespace

Task connect(const Site& site, int process_set, const std::vector<int>& ranks, Link& link) {
  const Builder build{site, process_set, ranks};
  if (is_meeting(process_set)) co_await call_the_roll(build);
  const tiered::Hosts hosts(site.hosts_of(ranks));
  std::shared_ptr<shm::Segment> segment;
  if (site.board && hosts.members_on.size() < ranks.size()) {
    const std::size_t size =
        shm::Lockstep::bytes_for(on_this_host(site, ranks).size(), site.settings.shm_chunk_size);
    co_await share_segment(site, process_set, ranks, size, segment);
  }
  if (!site.board || !segment) {
    link = build.through_mpi();
  } else if (hosts.members_on.size() == 1) {
    link = Builder::through_memory(build.lockstep(*site.board, segment));
  } else {
    link = build.through_both(build.lockstep(*site.board, segment), hosts);
  }
}

Task share_segment(const Site& site, int process_set, const std::vector<int>& ranks,
                   std::size_t size, std::shared_ptr<shm::Segment>& segment) {
  const Builder build{site, process_set, ranks};
  Claims failures;
  const auto attempt = [&](auto... arguments) {
    try {
      segment = std::make_shared<shm::Segment>(arguments...);
    } catch (const std::system_error& error) {
      failures.add("", error.what(), RankSet(site.placement.rank));
    }
  };

  shm::Segment::Address address;
  const auto message = std::as_writable_bytes(std::span(&address, 1));
  net::Peers host = build.peers(on_this_host(site, ranks), Purpose::kSegment);
  if (host.member() == 0) {
    attempt(size);
    if (segment) address = segment->address();
    for (std::size_t other = 1; other < host.members(); ++other) host.send(other, message);
  } else {
    host.receive(0, message);
  }
  co_await host.finish();
  if (host.member() != 0 && address.process != 0) attempt(address, size);

  const std::unique_ptr<Channel> everyone = build.tree(ranks, Purpose::kVotes);
  co_await everyone->exchange(failures);
  if (failures.subjects.empty()) co_return;
  segment.reset();
  if (site.placement.rank == ranks.front()) {
    site.log.write(
        Log::Level::kWarning,
        fmt::format("shared memory cannot be had ({}), so {} uses MPI "
                    "alone, which is slower. Run the ranks of a host as one user, in one container",
                    describe(failures.subjects.begin()->second, "failed at", "failed at"),
                    name_of_set(process_set)));
  }
}

}  // namespace roundel
