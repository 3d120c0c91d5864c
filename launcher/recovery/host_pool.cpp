#include "launcher/recovery/host_pool.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace roundel::launcher {

void HostPool::set_hosts(const HostShares& hosts) {
  std::map<std::string, std::size_t> position_of;
  for (const HostShare& old : hosts_) position_of.emplace(old.host, position_of.size());
  for (const HostShare& one : hosts) position_of.emplace(one.host, position_of.size());
  hosts_ = hosts;
  std::sort(hosts_.begin(), hosts_.end(), [&](const HostShare& one, const HostShare& other) {
    return position_of[one.host] < position_of[other.host];
  });
}

std::string HostPool::ban(const std::string& host, Time time) {
  Ban& ban = bans_[host];
  ban.end = kNever;
  if (!cooldown_) return host + " is left out from now on";
  constexpr int kMostDoublings = 12;
  const int seconds = std::min(cooldown_->least_seconds << std::min(++ban.count, kMostDoublings),
                               cooldown_->most_seconds);
  ban.end = time + std::chrono::seconds(seconds);
  // The host goes last, so that on its return it does not push out one that has worked meanwhile.
  std::stable_partition(hosts_.begin(), hosts_.end(),
                        [&](const HostShare& one) { return one.host != host; });
  return fmt::format("{} is left out for {} s", host, seconds);
}

HostShares HostPool::plan(Time time) const {
  HostShares shares;
  int room = max_ranks_;
  for (const HostShare& one : hosts_) {
    const auto ban = bans_.find(one.host);
    const int ranks = ban != bans_.end() && time < ban->second.end ? 0 : std::min(one.ranks, room);
    if (ranks > 0) shares.push_back({one.host, ranks});
    room -= ranks;
  }
  return shares;
}

Time HostPool::next_return(Time time) const {
  Time next = kNever;
  for (const auto& [host, ban] : bans_) {
    if (ban.end > time) next = std::min(next, ban.end);
  }
  return next;
}

}  // namespace roundel::launcher
