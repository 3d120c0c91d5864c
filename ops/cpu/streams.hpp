// A long buffer is walked as several interleaved streams. A prefetcher follows each only so far
// ahead, and one alone leaves too few misses in flight when the lines are in memory or in another
// core's cache.
#pragma once

#include <cstddef>

namespace roundel::cpu {

inline constexpr std::size_t kStreams = 4;
inline constexpr std::size_t kClaimingStreams = 2;                      // which run ahead anyway
inline constexpr std::size_t kLeastForStreams = std::size_t{16} << 10;  // bytes

/// Asks for a line a little after `place`, as its only holder. A plain load would leave a copy with
/// the core that wrote it, and the store that follows would wait for that to be called in.
inline void claim_ahead_of(const std::byte* place) {
  constexpr std::size_t kDistance = 1024;
#if defined(__x86_64__)  // compilers hold this instruction back, though every x86-64 accepts it
  asm("prefetchw %c1(%0)" : : "r"(place), "i"(kDistance));
#else
  __builtin_prefetch(place + kDistance, 1);
#endif
}

/// memcpy, by streams.
void copy(std::byte* to, const std::byte* from, std::size_t size);

/// Copies `cell` to `take` and then `give` to `cell`, in one pass that claims its lines. One of the
/// two may be null.
void trade(std::byte* cell, const std::byte* give, std::byte* take, std::size_t size);

}  // namespace roundel::cpu
