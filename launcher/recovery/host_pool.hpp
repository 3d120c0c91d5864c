// The hosts that an elastic job may use, oldest first, and those that it is leaving out.
#pragma once

#include <map>

#include "launcher/plan/layout.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// A plain value.
class HostPool {
 public:
  explicit HostPool(const Recovery& recovery)
      : max_ranks_(recovery.max_ranks.value_or(kMostRanks)), cooldown_(recovery.cooldown) {}

  /// All the hosts that there are now, each with its slots as its ranks.
  void offer(const Shares& hosts);
  /// For good, or for a cooldown that doubles each time. Returns that, in words.
  std::string ban(const std::string& host, Time time);

  /// The job that would start at `time`.
  [[nodiscard]] Shares plan(Time time) const;
  /// When the next ban ends, after `time`.
  [[nodiscard]] Time next_return(Time time) const;

 private:
  struct Ban {
    int count = 0;
    Time end{};
  };

  int max_ranks_;
  std::optional<Recovery::Cooldown> cooldown_;
  Shares hosts_;
  std::map<std::string, Ban> bans_;
};

}  // namespace roundel::launcher
