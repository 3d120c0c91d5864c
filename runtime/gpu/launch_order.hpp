// One order of launches for all process sets, which NCCL needs: if two ranks launch on two
// communicators in different orders, each waits for the other for ever.
//
// It is Skeen's algorithm. Every member of a set proposes a time from its own logical clock, and
// the latest proposal becomes the launch's time. Launches go by time, then by set. A proposal can
// only grow, so a launch is due once its time is settled and nothing that is waiting comes before
// it. Sets without common members never wait for each other.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

namespace roundel {

/// One rank's view. A set has one launch in it at a time. It does no I/O. One thread at a time.
class LaunchOrder {
 public:
  using Time = std::uint64_t;

  Time propose(int set) {
    waiting_[set] = {++clock_, false};
    return clock_;
  }

  /// `time` is the latest of the members' proposals.
  void settle(int set, Time time) {
    clock_ = std::max(clock_, time);
    waiting_[set] = {time, true};
  }

  /// The set whose launch is due, if any. It is not returned again.
  std::optional<int> take_next() {
    const auto first = std::min_element(
        waiting_.begin(), waiting_.end(),
        [](const auto& left, const auto& right) { return left.second.time < right.second.time; });
    if (first == waiting_.end() || !first->second.is_settled) return std::nullopt;
    return waiting_.extract(first).key();
  }

 private:
  struct Place {
    Time time;
    bool is_settled;
  };

  Time clock_ = 0;
  std::map<int, Place> waiting_;  // by set, which breaks ties
};

}  // namespace roundel
