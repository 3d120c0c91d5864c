// The backoff of a waiting thread, which spins, then yields, then sleeps; and the engine's periods.
#pragma once

#include <algorithm>
#include <chrono>

namespace roundel {

using Clock = std::chrono::steady_clock;

/// How often a wait calls WaitOptions::check_interrupt.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

/// Says how long a waiting thread keeps its core. Each time counts from the last progress.
struct Backoff {
  /// How long a thread that has been idle for `idle` may sleep between polls. 0 means that it only
  /// yields. The awaited message passes through `polled_hops` ranks in a row, each of which must
  /// poll for it. Their sleeps add up to a fixed fraction of the time already waited, which bounds
  /// the latency that polling adds.
  [[nodiscard]] Clock::duration sleep_after(Clock::duration idle, std::size_t polled_hops) const {
    if (polled_hops == 0) return kInterruptPeriod;
    if (idle < poll) return {};
    return std::clamp<Clock::duration>(idle / (polling_share * static_cast<int>(polled_hops)),
                                       std::chrono::microseconds(20), std::chrono::milliseconds(1));
  }

  Clock::duration spin;   // it spins until it has been idle for this long
  Clock::duration yield;  // and then yields until this
  Clock::duration poll;   // or until this, if no doorbell would wake it
  int polling_share;      // the inverse of that fraction
};

/// The backoff of a thread that waits for an operation. It has nothing else to do, and waking it
/// from sleep costs tens of microseconds, so it stays awake for long. It yields so as not to starve
/// other ranks when they outnumber the cores.
inline constexpr Backoff kCallerBackoff{std::chrono::microseconds(5), std::chrono::milliseconds(2),
                                        std::chrono::milliseconds(50), 64};

/// The backoff of the coordinator thread, which never yields: it shares its core with the training
/// thread, and a yield would give that thread a whole time slice.
inline constexpr Backoff kCoordinatorBackoff{
    std::chrono::microseconds(30), std::chrono::microseconds(30), {}, 8};

/// The period of the coordinator's tick, on which an idle rank answers rounds that others have
/// started, and a stuck rank looks for dead peers.
inline constexpr std::chrono::milliseconds kTick{100};

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace roundel
