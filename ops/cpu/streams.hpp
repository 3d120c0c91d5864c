// A long buffer is walked as several interleaved streams. A prefetcher follows each only so far
// ahead, and one alone leaves too few misses in flight when the lines are in memory or in another
// core's cache.
#pragma once

#include <cstddef>

namespace roundel::cpu {

inline constexpr std::size_t kStreams = 4;
inline constexpr std::size_t kLeastForStreams = std::size_t{16} << 10;  // bytes

/// memcpy, by streams.
void copy(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace roundel::cpu
