// Memory copies that are tuned for data in main memory or in another core's cache.
//
// A long buffer is walked as several interleaved *streams* of consecutive addresses. The hardware
// prefetcher runs only a fixed distance ahead of each stream, so a single stream would keep too few
// cache misses in flight.
#pragma once

#include <cstddef>

namespace roundel::cpu {

inline constexpr std::size_t kStreams = 4;
/// Loops that call prefetch_for_write() run ahead already, and so need fewer streams.
inline constexpr std::size_t kPrefetchingStreams = 2;
inline constexpr std::size_t kLeastForStreams = std::size_t{16} << 10;  // bytes

/// Prefetches the cache line a little after `address` in the exclusive state. A plain load would
/// leave a copy in the core that wrote the line, and the store that follows would have to wait for
/// that copy to be invalidated.
inline void prefetch_for_write(const std::byte* address) {
  constexpr std::size_t kDistance = 1024;
#if defined(__x86_64__)  // every x86-64 accepts this, but compilers emit it only with a flag
  asm("prefetchw %c1(%0)" : : "r"(address), "i"(kDistance));
#else
  __builtin_prefetch(address + kDistance, 1);
#endif
}

/// Like memcpy, but copies a long buffer as interleaved streams.
void copy(std::byte* to, const std::byte* from, std::size_t size);

/// Copies `shared` to `destination` and then `source` to `shared`, in one pass that prefetches
/// `shared` for writing. Either `source` or `destination` may be null.
void exchange_bytes(std::byte* shared, const std::byte* source, std::byte* destination,
                    std::size_t size);

}  // namespace roundel::cpu
