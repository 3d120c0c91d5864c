#include "launcher/recovery/host_pool.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace roundel::launcher {

void HostPool::offer(const Shares& hosts) {
  std::map<std::string, std::size_t> seniority;
  for (const Share& old : hosts_) seniority.emplace(old.host, seniority.size());
  for (const Share& one : hosts) seniority.emplace(one.host, seniority.size());
  hosts_ = hosts;
  std::sort(hosts_.begin(), hosts_.end(), [&](const Share& one, const Share& other) {
    return seniority[one.host] < seniority[other.host];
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
  // So that on its return it does not push out a host that has worked meanwhile.
  std::stable_partition(hosts_.begin(), hosts_.end(),
                        [&](const Share& one) { return one.host != host; });
  return fmt::format("{} is left out for {} s", host, seconds);
}

Shares HostPool::plan(Time time) const {
  Shares shares;
  int room = max_ranks_;
  for (const Share& one : hosts_) {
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
