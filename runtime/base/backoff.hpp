// How a thread waits: it spins, then yields, then sleeps.
#pragma once

#include <algorithm>
#include <chrono>

namespace roundel {

using Clock = std::chrono::steady_clock;

/// For how long after the last progress a thread keeps its core.
struct Patience {
  Clock::duration spin;
  Clock::duration yield;  // counted from the same moment
  int polling_share;      // see polling_interval()
};

/// A caller has nothing else to do, and waking it costs tens of microseconds. Yielding keeps that
/// from starving other ranks when they outnumber the cores.
inline constexpr Patience kCallerPatience{std::chrono::microseconds(5),
                                          std::chrono::microseconds(2000), 64};

/// The coordinator shares its core with the training thread, to which a yield would give a whole
/// time slice.
inline constexpr Patience kCoordinatorPatience{std::chrono::microseconds(30),
                                               std::chrono::microseconds(30), 8};

/// How often an idle rank answers the others, and a stuck one looks for dead peers.
inline constexpr std::chrono::milliseconds kTick{100};

/// How often a wait lets its caller interrupt it.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

/// Sleeping for a fraction of the time already waited bounds what polling can add to a wait.
inline Clock::duration polling_interval(const Patience& patience, Clock::duration idle) {
  return std::clamp<Clock::duration>(idle / patience.polling_share, std::chrono::microseconds(20),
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
