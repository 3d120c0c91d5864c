#include "runtime/execution/cpu_communicator.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ops/net/net_backend.hpp"
#include "ops/net/net_channel.hpp"
#include "ops/shm/shm_backend.hpp"
#include "ops/tiered/tiered_backend.hpp"
#include "ops/tiered/tiered_channel.hpp"

namespace roundel {
namespace {

/// Builds a CpuCommunicator for each kind of transport.
struct CommunicatorBuilder {
  const RankContext& context;
  int process_set;
  const std::vector<int>& ranks;

  [[nodiscard]] net::Peers peers(std::vector<int> group, TagPurpose purpose) const {
    return {*context.transport, std::move(group), tag_for(process_set, purpose)};
  }
  [[nodiscard]] std::unique_ptr<ControlChannel> channel(std::vector<int> group,
                                                        TagPurpose purpose) const {
    return std::make_unique<net::NetChannel>(peers(std::move(group), purpose));
  }
  [[nodiscard]] std::unique_ptr<Backend> backend(std::vector<int> group, TagPurpose purpose) const {
    return std::make_unique<net::NetBackend>(peers(std::move(group), purpose),
                                             context.settings.mpi_chunk_size);
  }

  [[nodiscard]] std::shared_ptr<shm::Lockstep> lockstep(
      const shm::LivenessTable& liveness_table, std::shared_ptr<shm::Segment> segment) const {
    std::vector<shm::Doorbell*> bells;
    std::size_t me = 0;
    for (const int rank : context.on_this_host(ranks)) {
      if (rank == context.placement.rank) me = bells.size();
      bells.push_back(&liveness_table.bell(context.local_rank_of(rank).value_or(0)));
    }
    return std::make_shared<shm::Lockstep>(std::move(segment), me, std::move(bells),
                                           context.settings.shm_chunk_size);
  }

  [[nodiscard]] CpuCommunicator through_messages() const {
    return {channel(ranks, TagPurpose::kControl),
            backend(ranks, TagPurpose::kData),
            {.hosts = ranks.size(), .host = group_rank(), .ranks = ranks.size()},
            ranks.size() > 1 ? context.transport->name() : "no transport"};
  }

  static CpuCommunicator through_memory(const std::shared_ptr<shm::Lockstep>& host,
                                        const tiered::Hosts& layout) {
    return {std::make_unique<shm::ShmChannel>(host), std::make_unique<shm::ShmBackend>(host),
            layout.place_of(host->group_rank()), "shared memory"};
  }

  [[nodiscard]] CpuCommunicator through_both(const std::shared_ptr<shm::Lockstep>& host,
                                             const tiered::Hosts& layout) const {
    const tiered::Place place = layout.place_of(group_rank());
    const auto ranks_on = [&](std::size_t rail) {
      std::vector<int> members;
      for (const std::size_t member : layout.rail(rail)) members.push_back(ranks[member]);
      return members;
    };
    tiered::TieredBackend::Tiers tiers{
        std::make_unique<shm::ShmBackend>(host), {}, backend(ranks, TagPurpose::kData)};
    tiers.rails.resize(place.largest_host);
    for (std::size_t rail = place.local_index; rail < place.largest_host;
         rail += place.local_size) {
      tiers.rails[rail] = std::make_unique<net::Rail>(peers(ranks_on(rail), TagPurpose::kRailData),
                                                      context.settings.mpi_chunk_size);
    }
    auto leaders =
        place.local_index == 0 ? channel(ranks_on(0), TagPurpose::kLeaderControl) : nullptr;
    return {std::make_unique<tiered::TieredChannel>(host, std::move(leaders)),
            std::make_unique<tiered::TieredBackend>(layout, group_rank(), std::move(tiers),
                                                    context.settings.mpi_chunk_size),
            place, "shared memory within hosts and MPI between them"};
  }

  [[nodiscard]] std::size_t group_rank() const {
    return group_rank_of(context.placement.rank, ranks);
  }
};

/// Waits until all members of a new process group have arrived. It also checks that they list the
/// same ranks, since a member with another list would map a segment of another size.
Task rendezvous(const CommunicatorBuilder& build) {
  const std::string members = RankSet::of(build.ranks).describe();
  const std::size_t own_hash =
      std::hash<std::string>()(fmt::format("{}", fmt::join(build.ranks, " ")));
  std::size_t first_ranks_hash = own_hash;
  const net::Peers peers = build.peers(build.ranks, TagPurpose::kSegment);
  co_await net::tell_each(peers, std::as_writable_bytes(std::span(&first_ranks_hash, 1)));
  if (first_ranks_hash != own_hash) {
    throw CollectiveError(fmt::format(
        "rank {} is making a group of {}, but rank {} is making one with other members. Every "
        "member must pass the same ranks, and ranks must create their groups in the same order",
        build.context.placement.rank, members, build.ranks.front()));
  }
  Claims nothing;
  const std::unique_ptr<ControlChannel> everyone = build.channel(build.ranks, TagPurpose::kControl);
  co_await everyone->exchange(nothing);
}

}  // namespace

Task connect(const RankContext& context, int process_set, const std::vector<int>& ranks,
             CpuCommunicator& cpu) {
  const CommunicatorBuilder build{context, process_set, ranks};
  if (is_rendezvous(process_set)) co_await rendezvous(build);
  const tiered::Hosts hosts(context.hosts_of(ranks));
  std::shared_ptr<shm::Segment> segment;
  if (context.liveness_table && hosts.members_on.size() < ranks.size()) {
    const std::size_t size = shm::Lockstep::bytes_for(context.on_this_host(ranks).size(),
                                                      context.settings.shm_chunk_size);
    co_await context.share_segment(process_set, ranks, size, segment);
  }
  if (!context.liveness_table || !segment) {
    cpu = build.through_messages();
  } else if (hosts.members_on.size() == 1) {
    cpu = CommunicatorBuilder::through_memory(build.lockstep(*context.liveness_table, segment),
                                              hosts);
  } else {
    cpu = build.through_both(build.lockstep(*context.liveness_table, segment), hosts);
  }
}

}  // namespace roundel
