// The kernels of streams.hpp. Included once for each instruction set, hence the toggling guard.
#if defined(ROUNDEL_STREAMS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ROUNDEL_STREAMS_INL
#undef ROUNDEL_STREAMS_INL
#else
#define ROUNDEL_STREAMS_INL
#endif

#include <algorithm>

#include "ops/buffer.hpp"
#include "ops/cpu/formats_inl.hpp"
#include "ops/cpu/streams.hpp"

HWY_BEFORE_NAMESPACE();
namespace roundel::cpu::HWY_NAMESPACE {

/// Visits as many whole lines as make equal streams, and returns the byte that it stopped at.
template <std::size_t kCount, class Visit>
HWY_INLINE std::size_t for_each_vector(std::size_t size, Visit visit) {
  const hn::ScalableTag<std::uint8_t> d;
  const std::size_t line = std::max(kCacheLine, hn::Lanes(d));
  const std::size_t stream = size / kCount / line * line;
  for (std::size_t start = 0; start < stream; start += line) {
    for (std::size_t index = 0; index < kCount; ++index) {
      for (std::size_t within = 0; within < line; within += hn::Lanes(d)) {
        visit(d, index * stream + start + within);
      }
    }
  }
  return kCount * stream;
}

inline void copy_on_target(std::byte* to, const std::byte* from, std::size_t size) {
  const std::size_t done = for_each_vector<kStreams>(
      size, [=](auto d, std::size_t at) HWY_ATTR { store(load_lanes(d, from + at), to + at); });
  std::memcpy(to + done, from + done, size - done);
}

template <bool kGives, bool kTakes>
void trade_lines(std::byte* cell, const std::byte* give, std::byte* take, std::size_t size) {
  const std::size_t done =
      for_each_vector<kClaimingStreams>(size, [=](auto d, std::size_t at) HWY_ATTR {
        if (at % kCacheLine == 0) claim_ahead_of(cell + at);
        if constexpr (kTakes) store(load_lanes(d, cell + at), take + at);
        if constexpr (kGives) store(load_lanes(d, give + at), cell + at);
      });
  if constexpr (kTakes) std::memcpy(take + done, cell + done, size - done);
  if constexpr (kGives) std::memcpy(cell + done, give + done, size - done);
}

inline void trade_on_target(std::byte* cell, const std::byte* give, std::byte* take,
                            std::size_t size) {
  if (take == nullptr) return trade_lines<true, false>(cell, give, take, size);
  if (give == nullptr) return trade_lines<false, true>(cell, give, take, size);
  trade_lines<true, true>(cell, give, take, size);
}

}  // namespace roundel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
