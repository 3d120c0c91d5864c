// When to end a rank whose job has failed.
#pragma once

#include <algorithm>
#include <csignal>

#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// Decides when a rank gets SIGTERM, and then SIGKILL. If the rank is busy, as with saving a
/// checkpoint, each signal is delayed by up to the grace period. SIGKILL gets its own delay because
/// a SIGTERM handler may start a save. A plain value.
class WindDown {
 public:
  /// The time that a rank gets to learn of the failure, and to begin to save.
  static constexpr std::chrono::milliseconds kTimeToNotice{500};
  /// The least time from SIGTERM to SIGKILL, unless there is no grace period.
  static constexpr std::chrono::milliseconds kTimeToTerminate{1000};

  /// A rank with no work is killed after `wait`.
  WindDown(Time start, std::chrono::milliseconds wait, std::chrono::milliseconds grace)
      : terminate_at_(start + kTimeToNotice),
        kill_at_(start + std::min(wait, grace)),
        grace_(grace),
        grace_ends_(start + grace) {}

  /// Returns the signal that is due, which the caller must send, or 0.
  int take_due(bool has_work, Time time) {
    if (has_work && !is_grace_over(time)) return 0;
    if (terminate_at_ == kNever) return time >= kill_at_ ? SIGKILL : 0;
    if (time < terminate_at_ && !is_grace_over(time)) return 0;
    terminate_at_ = kNever;
    grace_ends_ = time + grace_;
    kill_at_ = std::max(kill_at_, time + std::min(kTimeToTerminate, grace_));
    return SIGTERM;
  }

 private:
  [[nodiscard]] bool is_grace_over(Time time) const { return time >= grace_ends_; }

  Time terminate_at_;
  Time kill_at_;
  std::chrono::milliseconds grace_;
  Time grace_ends_;
};

}  // namespace roundel::launcher
