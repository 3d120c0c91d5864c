// The arithmetic of one element. Half types are converted by hand and not by CUDA's intrinsics, so
// that tests on the host check the very code that a GPU runs.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

#include "ops/nccl/kernels/grid.hpp"

namespace roundel::gpu {

/// std::bit_cast, which C++17 lacks.
template <typename To, typename From>
ROUNDEL_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// The bits of an IEEE 754 half-precision float.
struct Float16 {
  std::uint16_t bits;
};
/// The bits of a bfloat16.
struct BFloat16 {
  std::uint16_t bits;
};

ROUNDEL_HOST_DEVICE float widen(float value) { return value; }
ROUNDEL_HOST_DEVICE double widen(double value) { return value; }
ROUNDEL_HOST_DEVICE float widen(BFloat16 value) {
  return same_bits<float>(std::uint32_t{value.bits} << 16);
}
ROUNDEL_HOST_DEVICE float widen(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16;
  const std::uint32_t magnitude = (value.bits & 0x7FFFU) << 13;
  if (magnitude >= 0x7C00U << 13) return same_bits<float>(sign | 0x7F800000U | magnitude);
  // The multiplication moves the exponent's bias, and normalises a subnormal.
  return same_bits<float>(sign | magnitude) * 0x1p112F;
}

/// The type in which arithmetic on T is done: float for the half types, and otherwise T.
template <typename T>
using Widened = decltype(widen(T{}));

/// Drops the low `dropped` bits, rounding to nearest even.
ROUNDEL_HOST_DEVICE std::uint32_t round_off(std::uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

ROUNDEL_HOST_DEVICE std::uint32_t float16_magnitude(std::uint32_t magnitude) {
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  if (magnitude > 0x7F800000U) return 0x7E00;
  if (magnitude >= kRebias + (31U << 23)) return 0x7C00;
  if (magnitude >= kRebias + (1U << 23)) return round_off(magnitude - kRebias, 13);
  // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
  return same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) -
         same_bits<std::uint32_t>(0.5F);
}

/// Rounds to nearest even.
template <typename T>
ROUNDEL_HOST_DEVICE T narrow(Widened<T> value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    const auto bits = same_bits<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
    const std::uint32_t rounded = std::is_same_v<T, Float16> ? float16_magnitude(magnitude)
                                  : magnitude > 0x7F800000U  ? 0x7FC0
                                                             : round_off(magnitude, 16);
    return {static_cast<std::uint16_t>((bits >> 16 & 0x8000U) | rounded)};
  }
}

template <typename T>
inline constexpr T kLeast = std::numeric_limits<T>::min();
template <typename T>
inline constexpr T kMost = std::numeric_limits<T>::max();

/// Converts to the integer type T, truncating toward zero and clamping to its range.
template <typename T>
ROUNDEL_HOST_DEVICE T saturate(double value) {
  if (value <= static_cast<double>(kLeast<T>)) return kLeast<T>;
  if (value >= static_cast<double>(kMost<T>)) return kMost<T>;
  return static_cast<T>(value);
}

// NCCL's minimum and maximum drop a NaN, whereas ours must propagate it. So floats are reduced as
// *sort keys*: integers that have the same order, with NaN mapped to the extreme that wins.

template <typename Real>
using KeyOf = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;

/// Maps a float's bits to its sort key, or back: the function is its own inverse. The lowest and
/// highest keys both map to a NaN.
template <typename Key>
ROUNDEL_HOST_DEVICE Key reverse_negatives(Key bits) {
  return bits < 0 ? bits ^ kMost<Key> : bits;
}

template <typename Real>
ROUNDEL_HOST_DEVICE KeyOf<Real> key_of(Real value, bool nan_is_least) {
  using Key = KeyOf<Real>;
  // NOLINTNEXTLINE(misc-redundant-expression): isnan() differs between host and device
  if (value != value) return nan_is_least ? kLeast<Key> : kMost<Key>;
  return reverse_negatives(same_bits<Key>(value));
}

template <typename Real>
ROUNDEL_HOST_DEVICE Real value_of(KeyOf<Real> key) {
  return same_bits<Real>(reverse_negatives(key));
}

}  // namespace roundel::gpu
