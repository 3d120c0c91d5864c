// The arithmetic that the batched kernels do on each element.
//
// Half types are converted by hand and not by CUDA's intrinsics, so that tests on the host check
// the very code that a GPU runs.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

#include "ops/dtype.hpp"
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

/// The wire format of kInt128, which NCCL lacks: the number high * 2^32 + low. A 64-bit integer
/// fills only 32 bits of each *limb*, so NCCL can sum the limbs separately, with no carries.
struct alignas(16) Limbs {
  static constexpr std::int64_t kBase = std::int64_t{1} << 32;

  std::int64_t high;
  std::int64_t low;  // never negative

  template <typename T>
  static ROUNDEL_HOST_DEVICE Limbs of(T value) {
    return {static_cast<std::int64_t>(value >> 32), static_cast<std::uint32_t>(value)};
  }

  [[nodiscard]] ROUNDEL_HOST_DEVICE double as_double() const {
    return static_cast<double>(high) * static_cast<double>(kBase) + static_cast<double>(low);
  }

  /// Long division, toward zero. Returns the bits of the quotient, which must fit in 64.
  [[nodiscard]] ROUNDEL_HOST_DEVICE std::uint64_t divided_by(std::int64_t divisor) const {
    const std::int64_t upper = high + low / kBase;
    const std::int64_t quotient = upper / divisor - (upper % divisor < 0 ? 1 : 0);  // rounded down
    const std::int64_t rest = (upper - quotient * divisor) * kBase + low % kBase;
    const bool rounds_up = upper < 0 && rest % divisor != 0;
    return (static_cast<std::uint64_t>(quotient) << 32) +
           static_cast<std::uint64_t>(rest / divisor + (rounds_up ? 1 : 0));
  }
};

/// The cast and scaling that the kernel applies to each element. `wire` is the type that NCCL sees:
/// the type `tensor` itself, a wider one, or the integer type of a float's sort keys (see key_of).
struct Conversion {
  enum class Mode : std::uint8_t { kCopy, kFill, kPack, kUnpack, kAdd };

  Mode mode = Mode::kCopy;
  std::uint8_t word_size = 1;  // for kCopy, whose elements are untyped words of up to 8 bytes
  DType tensor = DType::kUInt8;
  DType wire = DType::kUInt8;
  bool nan_is_least = false;
  bool scales = false;
  /// An integer total is divided by this, in integer arithmetic, unless `scales` is set.
  std::int32_t divisor = 1;
  double factor = 1.0;
  /// Packing multiplies a float by this last of all, so that the sum of an average cannot overflow.
  float shrink = 1;
  std::uint64_t filler = 0;  // for kFill, which writes this to every 64-bit word
  /// For kAdd, which adds arrays of a half type in float32, each times `shrink`, and unpacks the
  /// total. There are `terms` arrays, and each begins `term_stride` elements after the last.
  std::uint32_t terms = 0;
  std::uint32_t term_stride = 0;

  template <typename Wire, typename T>
  [[nodiscard]] ROUNDEL_HOST_DEVICE Wire pack(T value) const {
    if constexpr (std::is_integral_v<T>) {
      if (scales) value = saturate<T>(static_cast<double>(value) * factor);
      if constexpr (std::is_same_v<Wire, Limbs>) {
        return Limbs::of(value);
      } else {
        return value;
      }
    } else {
      if (scales) value = narrow<T>(widen(value) * static_cast<Widened<T>>(factor));
      if constexpr (std::is_integral_v<Wire>) {
        return key_of(widen(value), nan_is_least);
      } else {
        return narrow<Wire>(widen(value) * shrink);
      }
    }
  }

  template <typename T, typename Wire>
  [[nodiscard]] ROUNDEL_HOST_DEVICE T unpack(Wire total) const {
    if constexpr (std::is_same_v<Wire, Limbs>) {
      return scales ? saturate<T>(total.as_double() * factor)
                    : static_cast<T>(total.divided_by(divisor));
    } else if constexpr (std::is_integral_v<T>) {
      if (scales) return saturate<T>(static_cast<double>(total) * factor);
      return static_cast<T>(divisor == 1 ? total : total / static_cast<Wire>(divisor));
    } else if constexpr (std::is_integral_v<Wire>) {
      return unpack<T>(value_of<Widened<T>>(total));
    } else {
      using Real = Widened<T>;
      const Real sum = widen(total);
      Real result = sum * static_cast<Real>(factor);
      // The average of finite terms is finite, though the rounding of 1/N can push it past the
      // limit.
      if (!scales && result > kMost<Real> && sum <= kMost<Real>) result = kMost<Real>;
      if (!scales && result < -kMost<Real> && sum >= -kMost<Real>) result = -kMost<Real>;
      return narrow<T>(result);
    }
  }
};

}  // namespace roundel::gpu
