// The hosts that an elastic job may use, oldest first, and those that it is leaving out.
#pragma once

#include <map>

#include "launcher/plan/layout.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// The hosts that are available, and the blacklist of those that have failed. A plain value.
class HostPool {
 public:
  explicit HostPool(const Recovery& recovery)
      : max_ranks_(recovery.max_ranks.value_or(kMostRanks)), cooldown_(recovery.cooldown) {}

  /// Replaces the list of available hosts. Each one's `ranks` is its count of slots.
  void set_hosts(const HostShares& hosts);
  /// Blacklists a host for good, or for a cooldown that doubles each time. Returns a message that
  /// says so.
  std::string ban(const std::string& host, Time time);

  /// The hosts and ranks of a job that would start at `time`.
  [[nodiscard]] HostShares plan(Time time) const;
  /// When the next ban ends, after `time`.
  [[nodiscard]] Time next_return(Time time) const;

 private:
  /// How often a host has been blacklisted, and until when.
  struct Ban {
    int count = 0;
    Time end{};
  };

  int max_ranks_;
  std::optional<Recovery::Cooldown> cooldown_;
  HostShares hosts_;
  std::map<std::string, Ban> bans_;
};

}  // namespace roundel::launcher
