// Removes duplicate signals. Slurm signals the launcher, its own task and the rank all at once, and
// a handler that is saving a checkpoint must not be entered three times.
#pragma once

#include <csignal>
#include <map>

#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// Decides when a supervisor passes a signal on to its rank, merging the copies of one signal. A
/// rank gets SIGTERM only once. A plain value.
class SignalRelay {
 public:
  /// How long a signal waits to see whether the rank has had it directly.
  static constexpr std::chrono::milliseconds kDelay{50};
  /// Within this time of a delivery, the same signal again is a duplicate.
  static constexpr std::chrono::milliseconds kDuplicateWindow{500};

  void request(int number, Time time) {
    const auto last = delivered_.find(number);
    if (last != delivered_.end() && (number == SIGTERM || time < last->second + kDuplicateWindow))
      return;
    due_.try_emplace(number, time + kDelay);
  }

  void note_delivery(int number, Time time) {
    delivered_[number] = time;
    due_.erase(number);
  }

  [[nodiscard]] Time next_due() const {
    Time next = kNever;
    for (const auto& [number, due] : due_) next = std::min(next, due);
    return next;
  }

  /// Returns the signals that are due, which the caller must deliver.
  std::vector<int> take_due(Time time) {
    std::vector<int> numbers;
    for (const auto& [number, due] : due_) {
      if (due <= time) numbers.push_back(number);
    }
    for (const int number : numbers) note_delivery(number, time);
    return numbers;
  }

 private:
  std::map<int, Time> due_;
  std::map<int, Time> delivered_;
};

}  // namespace roundel::launcher
