// The backoff of a waiting thread, which spins, then yields, then sleeps; and the engine's periods.
#pragma once

#include <algorithm>
#include <chrono>

namespace roundel {

using Clock = std::chrono::steady_clock;

/// Says how long after the last progress a waiting thread keeps its core before it sleeps.
struct Backoff {
  Clock::duration spin;   // it spins until this much time has passed
  Clock::duration yield;  // it then yields until this much has, counted from the same moment
  int polling_share;      // see polling_interval()
};

/// The backoff of a thread that waits for an operation. It has nothing else to do, and waking it
/// from sleep costs tens of microseconds, so it stays awake for long. It yields so as not to starve
/// other ranks when they outnumber the cores.
inline constexpr Backoff kCallerBackoff{std::chrono::microseconds(5),
                                        std::chrono::microseconds(2000), 64};

/// The backoff of the coordinator thread, which never yields: it shares its core with the training
/// thread, and a yield would give that thread a whole time slice.
inline constexpr Backoff kCoordinatorBackoff{std::chrono::microseconds(30),
                                             std::chrono::microseconds(30), 8};

/// The period of the coordinator's tick, on which an idle rank answers rounds that others have
/// started, and a stuck rank looks for dead peers.
inline constexpr std::chrono::milliseconds kTick{100};

/// How often a wait calls WaitOptions::check_interrupt.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

/// How long to sleep between polls after `idle` without progress. Sleeping for a fraction of the
/// time already waited bounds the latency that polling adds.
inline Clock::duration polling_interval(const Backoff& backoff, Clock::duration idle) {
  return std::clamp<Clock::duration>(idle / backoff.polling_share, std::chrono::microseconds(20),
                                     std::chrono::milliseconds(1));
}

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace roundel
