// Software prefetches, and a copy that uses them. The hardware's own prefetcher stops at the end of
// each page, and so keeps too few cache misses in flight.
#pragma once

#include <cstddef>

namespace roundel::cpu {

/// Prefetches the cache line a page after `address`, which may lie beyond the buffer.
inline void prefetch_for_read(const std::byte* address) {
  constexpr std::size_t kDistance = 4096;
#if defined(__x86_64__)
  asm("prefetcht0 %c1(%0)" : : "r"(address), "i"(kDistance));
#else
  __builtin_prefetch(address + kDistance);
#endif
}

/// Prefetches the cache line a little after `address` in the exclusive state. A plain load would
/// leave a copy in the core that wrote the line, and the store that follows would have to wait for
/// that copy to be invalidated.
inline void prefetch_for_write(const std::byte* address) {
  constexpr std::size_t kDistance = 2048;
#if defined(__x86_64__)  // every x86-64 accepts this, but compilers emit it only with a flag
  asm("prefetchw %c1(%0)" : : "r"(address), "i"(kDistance));
#else
  __builtin_prefetch(address + kDistance, 1);
#endif
}

/// Copies `shared` to `destination` and then `source` to `shared`, in one pass that prefetches
/// both. Either `source` or `destination` may be null.
void exchange_bytes(std::byte* shared, const std::byte* source, std::byte* destination,
                    std::size_t size);

}  // namespace roundel::cpu
