// Puts the NCCL launches of all process sets into one global order. NCCL needs that: if two ranks
// launch on two communicators in different orders, each waits for the other for ever.
//
// This is Skeen's algorithm for atomic multicast. Every member of a process set proposes a time
// from its own logical clock, and the latest proposal becomes the launch's time. Launches run in
// order of time, and then of process set id. A launch's time can only grow from the proposal, so
// the launch is due once its time is settled and no waiting launch comes before it. Process sets
// without common members never wait for each other.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

namespace roundel {

/// One rank's queue of launches that await their turn. It holds at most one launch for each process
/// set, and does no I/O. One thread at a time.
class LaunchOrder {
 public:
  using Time = std::uint64_t;

  /// Queues a launch of the process set `set`, and returns the time that this rank proposes for it.
  Time propose(int set) {
    waiting_[set] = {++clock_, false};
    return clock_;
  }

  /// Fixes the time of the set's launch. `time` is the latest of the members' proposals.
  void settle(int set, Time time) {
    clock_ = std::max(clock_, time);
    waiting_[set] = {time, true};
  }

  /// Removes the launch that is due, if there is one, and returns its process set.
  std::optional<int> take_next() {
    const auto first = std::min_element(
        waiting_.begin(), waiting_.end(),
        [](const auto& left, const auto& right) { return left.second.time < right.second.time; });
    if (first == waiting_.end() || !first->second.is_settled) return std::nullopt;
    return waiting_.extract(first).key();
  }

 private:
  /// A launch's position in the order: this rank's proposal, until it is settled.
  struct Position {
    Time time;
    bool is_settled;
  };

  Time clock_ = 0;
  std::map<int, Position> waiting_;  // by set, which breaks ties
};

}  // namespace roundel
