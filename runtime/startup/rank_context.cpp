#include "runtime/startup/rank_context.hpp"

#include <numeric>
#include <system_error>
#include <thread>

#include "ops/cpu/reduce.hpp"
#include "ops/net/net_channel.hpp"
#include "ops/tiered/hosts.hpp"

namespace roundel {
namespace {

constexpr std::string_view kErrorsKey = "errors";

std::string claim_of(const SettingInfo& setting, const Settings& settings) {
  if (setting.type == SettingInfo::Type::kPath)
    return (settings.*setting.path).empty() ? "none" : "a file";
  const std::size_t value = settings.*setting.field;
  return setting.choices.empty() ? std::to_string(value) : std::string(setting.choices[value]);
}

/// Polls a task until it is done. It is for start-up, when there is no engine yet.
void run_to_end(Task task) {
  while (!task.done()) {
    if (!task.poll()) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void warn_once_of_each(const Claims& findings, std::size_t size, const Log& log) {
  for (const auto& [kind, values] : findings.by_key) {
    const auto& [text, ranks] = *values.begin();
    log.write(Log::Level::kWarning, ranks.size() == size ? text : ranks.describe() + ": " + text);
  }
}

}  // namespace

Claims claims_about(const Settings& settings, int rank) {
  const RankSet self(rank);
  Claims claims;
  claims.add("the version of Roundel", ROUNDEL_VERSION, self);
  for (const std::string& error : settings.errors) claims.add(kErrorsKey, error, self);
  for (const SettingInfo& setting : setting_table()) {
    if (!setting.must_agree) continue;
    claims.add(fmt::format("ROUNDEL_{0} (or HOROVOD_{0})", setting.name),
               claim_of(setting, settings), self);
  }
  return claims;
}

void check_settings(const Claims& merged) {
  if (const auto bad = merged.by_key.find(kErrorsKey); bad != merged.by_key.end()) {
    throw UsageError("bad setting: " + describe(bad->second, "has", "have"));
  }
  for (const auto& [key, values] : merged.by_key) {
    if (values.size() == 1) continue;
    throw UsageError(fmt::format(
        "ranks disagree on {}: {}. Make it the same on every host (mpirun passes a variable on "
        "with -x NAME)",
        key, describe(values, "has", "have")));
  }
}

RankContext::RankContext(std::unique_ptr<Transport> connection, const Environment& environment,
                         ApiLoader load_api, const Findings& findings)
    : transport(std::move(connection)),
      settings(Settings::read(environment)),
      placement(Placement::of(transport->rank(), transport->hosts())),
      log(settings, placement.rank),
      supervisor(environment),
      gpu(std::make_unique<GpuContext>(std::move(load_api), placement.local_rank)) {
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

  Claims claims = claims_about(settings, placement.rank);
  net::NetChannel channel(net::Peers(*transport, ranks, tag_for(0, TagPurpose::kControl)));
  run_to_end(channel.exchange(claims));
  check_settings(claims);

  if (settings.nccl_ring != 0) gpu->algorithms.emplace(gpu::nccl::kRingOnly);

  Claims found;
  for (const auto& [kind, text] : findings) found.add(kind, text, RankSet(placement.rank));
  tracer = std::make_unique<trace::Tracer>(settings, placement, log, gpu->binding);
  const trace::Nanoseconds begun = trace::since_boot();
  run_to_end(channel.exchange(found));
  tracer->events().round_ended(0, begun);
  if (placement.rank == 0) warn_once_of_each(found, ranks.size(), log);

  if (settings.shared_memory == 0 || tiered::Hosts(hosts).members_on.size() == ranks.size()) return;
  std::shared_ptr<shm::Segment> segment;
  const std::size_t size = shm::LivenessTable::bytes_for(local_ranks.size());
  run_to_end(share_segment(0, ranks, size, segment, shm::RingTable::bytes_for(local_ranks.size())));
  if (!segment) return;
  rings.emplace(segment->data() + size, local_ranks.size(), placement.local_rank);
  liveness_table.emplace(std::move(segment), placement.local_rank);
}

std::vector<int> RankContext::all_ranks() const {
  std::vector<int> ranks(static_cast<std::size_t>(placement.size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<int> RankContext::hosts_of(const std::vector<int>& ranks) const {
  std::vector<int> ids;
  ids.reserve(ranks.size());
  for (const int rank : ranks) ids.push_back(transport->hosts()[static_cast<std::size_t>(rank)]);
  return ids;
}

std::optional<std::size_t> RankContext::local_rank_of(int rank) const {
  const auto position = std::lower_bound(local_ranks.begin(), local_ranks.end(), rank);
  if (position == local_ranks.end() || *position != rank) return std::nullopt;
  return position - local_ranks.begin();
}

std::vector<int> RankContext::on_this_host(const std::vector<int>& ranks) const {
  std::vector<int> local;
  std::ranges::set_intersection(ranks, local_ranks, std::back_inserter(local));
  return local;
}

Task RankContext::share_segment(int process_set, const std::vector<int>& ranks, std::size_t size,
                                std::shared_ptr<shm::Segment>& segment, std::size_t sparse) const {
  Claims failures;
  const auto attempt = [&](auto... arguments) {
    try {
      segment = std::make_shared<shm::Segment>(arguments..., sparse);
    } catch (const std::system_error& error) {
      failures.add("", error.what(), RankSet(placement.rank));
    }
  };

  shm::Segment::Address address;
  const net::Peers host(*transport, on_this_host(ranks),
                        tag_for(process_set, TagPurpose::kSegment));
  if (host.group_rank() == 0) attempt(size);
  if (segment) address = segment->address();
  co_await net::tell_each(host, std::as_writable_bytes(std::span(&address, 1)));
  if (host.group_rank() != 0 && address.process != 0) attempt(address, size);

  net::NetChannel everyone(
      net::Peers(*transport, ranks, tag_for(process_set, TagPurpose::kControl)));
  co_await everyone.exchange(failures);
  if (segment) segment->stop_sharing();  // or `ulimit -n` would limit the number of process sets
  if (failures.by_key.empty()) co_return;
  segment.reset();
  if (placement.rank == ranks.front()) {
    log.write(
        Log::Level::kWarning,
        fmt::format("shared memory is not available ({}), so {} uses {} alone, which is slower. "
                    "Run all the ranks of a host as the same user, and in the same container",
                    describe(failures.by_key.begin()->second, "failed at", "failed at"),
                    name_of_set(process_set), transport->name()));
  }
}

}  // namespace roundel
