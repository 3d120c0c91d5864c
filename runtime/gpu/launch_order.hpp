// Puts the NCCL launches of all process sets into one global order. NCCL needs that: if two ranks
// launch on two communicators in different orders, each waits for the other for ever.
//
// This is Skeen's algorithm for atomic multicast. Every member of a process set proposes a time
// from its own logical clock, and the latest proposal becomes the launch's time. Launches run in
// order of time, and then of process set id. A launch's time can only grow from the proposal, so
// the launch is due once its time is settled and no waiting launch comes before it. Process sets
// without common members never wait for each other.
//
// A proposal holds up the rank's other process sets until it is settled. So it is usually made
// after the vote, in an exchange of its own. While only one set has launches, nobody is held up,
// and the proposal rides with the ballot.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

namespace roundel {

/// One rank's queue of launches that await their turn. It holds at most one launch for each process
/// set, and does no I/O. One thread at a time.
class LaunchOrder {
 public:
  using Time = std::uint64_t;  // from 1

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

  /// Whether it is the turn of the set's launch. It stays so until finish().
  [[nodiscard]] bool is_due(int set) const {
    const auto first = std::min_element(
        waiting_.begin(), waiting_.end(),
        [](const auto& left, const auto& right) { return left.second.time < right.second.time; });
    return first != waiting_.end() && first->first == set && first->second.is_settled;
  }

  void finish(int set) {
    waiting_.erase(set);
    if (last_set_ != set && last_set_ != kNoSet) in_a_row_ = 0;
    last_set_ = set;
    in_a_row_ = std::min(in_a_row_ + 1, kAloneAfter);
  }

  /// Takes back the set's proposal, if it has one, since there is nothing to launch.
  void withdraw(int set) { waiting_.erase(set); }

  /// Whether this is the only process set with recent launches. It is only a hint: the order is
  /// correct even if the members get different answers.
  [[nodiscard]] bool is_alone(int set) const {
    return waiting_.empty() && last_set_ == set && in_a_row_ == kAloneAfter;
  }

 private:
  /// A launch's position in the order: this rank's proposal, until it is settled.
  struct Position {
    Time time;
    bool is_settled;
  };

  static constexpr int kNoSet = -1;
  static constexpr int kAloneAfter = 32;  // launches in a row

  Time clock_ = 0;
  int last_set_ = kNoSet;
  int in_a_row_ = kAloneAfter;
  std::map<int, Position> waiting_;  // by set, which breaks ties
};

}  // namespace roundel
