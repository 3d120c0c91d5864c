// Slurm signals the launcher, the task and the rank itself all at once. A handler that is saving a
// checkpoint must not be entered three times.
#pragma once

#include <csignal>
#include <map>

#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// Merges the copies of one signal. A rank gets SIGTERM only once. A plain value.
class SignalRelay {
 public:
  /// How long a signal waits to see whether the rank has had it directly.
  static constexpr std::chrono::milliseconds kDelay{50};
  /// Within this, another of the same number is a copy.
  static constexpr std::chrono::milliseconds kEcho{500};

  void request(int number, Time time) {
    const auto last = delivered_.find(number);
    if (last != delivered_.end() && (number == SIGTERM || time < last->second + kEcho)) return;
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

  /// The caller delivers them.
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
