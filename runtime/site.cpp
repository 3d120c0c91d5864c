#include "runtime/site.hpp"

#include <numeric>
#include <thread>

#include "ops/cpu/reduce_simd.hpp"
#include "ops/net/tree_channel.hpp"
#include "runtime/link.hpp"

namespace roundel {
namespace {

/// For start-up, when there is no engine yet to drive a task.
void run_to_end(Task task) {
  while (!task.done()) {
    if (!task.poll()) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void warn_once_of_each(const Claims& findings, std::size_t size, const Log& log) {
  for (const auto& [kind, variants] : findings.subjects) {
    const auto& [text, ranks] = *variants.begin();
    log.write(Log::Level::kWarning, ranks.size() == size ? text : ranks.describe() + ": " + text);
  }
}

}  // namespace

Site::Site(std::unique_ptr<Transport> connection, const Environment& environment,
           ApiLoader load_api, const Findings& findings)
    : transport(std::move(connection)),
      settings(Settings::read(environment)),
      placement(Placement::of(transport->rank(), transport->hosts())),
      log(settings, placement.rank),
      supervisor(environment),
      gpu(std::make_unique<Gpu>(std::move(load_api), placement.local_rank)) {
  const std::vector<int> ranks = all_ranks();
  const std::vector<int>& hosts = transport->hosts();
  std::copy_if(ranks.begin(), ranks.end(), std::back_inserter(local_ranks), [&](int rank) {
    return hosts[static_cast<std::size_t>(rank)] == hosts[static_cast<std::size_t>(placement.rank)];
  });
  log.write(Log::Level::kInfo, std::string("reductions use ") + cpu::simd_target());
  if (placement.rank == 0) {
    for (const std::string& warning : settings.warnings) log.write(Log::Level::kWarning, warning);
    std::ranges::copy(trace::Tracer::problems_with(settings), std::back_inserter(settings.errors));
  }

  Claims claims = settings.claims(placement.rank);
  net::TreeChannel channel(net::Peers(*transport, ranks, tag_for(0, Purpose::kVotes)));
  run_to_end(channel.exchange(claims));
  Settings::check(claims);

  if (settings.nccl_ring != 0) gpu->algorithms.emplace(gpu::nccl::kRingOnly);

  Claims found;
  for (const auto& [kind, text] : findings) found.add(kind, text, RankSet(placement.rank));
  tracer = std::make_unique<trace::Tracer>(settings, placement, log, gpu->binding);
  const trace::Nanoseconds begun = trace::since_boot();
  run_to_end(channel.exchange(found));
  tracer->events().voted(0, begun);
  if (placement.rank == 0) warn_once_of_each(found, ranks.size(), log);

  if (settings.shared_memory == 0 || tiered::Hosts(hosts).members_on.size() == ranks.size()) return;
  std::shared_ptr<shm::Segment> segment;
  run_to_end(share_segment(*this, 0, ranks, shm::Board::bytes_for(local_ranks.size()), segment));
  if (segment) board.emplace(std::move(segment), placement.local_rank);
}

std::vector<int> Site::all_ranks() const {
  std::vector<int> ranks(static_cast<std::size_t>(placement.size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<int> Site::hosts_of(const std::vector<int>& ranks) const {
  std::vector<int> ids;
  ids.reserve(ranks.size());
  for (const int rank : ranks) ids.push_back(transport->hosts()[static_cast<std::size_t>(rank)]);
  return ids;
}

std::optional<std::size_t> Site::local_rank_of(int rank) const {
  const auto place = std::lower_bound(local_ranks.begin(), local_ranks.end(), rank);
  if (place == local_ranks.end() || *place != rank) return std::nullopt;
  return place - local_ranks.begin();
}

}  // namespace roundel
