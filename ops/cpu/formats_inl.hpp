// How each element type is loaded into SIMD lanes and packed for storing. A format has:
//   load(d, bytes)  lanes from memory      pack(d, lanes)  what store() writes
//   round(d, lanes) lanes rounded to the format's precision
// Highway's own half conversions truncate on some targets, so these round to nearest even by hand.

// Included once for each instruction set, hence Highway's toggling guard.
#if defined(ROUNDEL_FORMATS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ROUNDEL_FORMATS_INL
#undef ROUNDEL_FORMATS_INL
#else
#define ROUNDEL_FORMATS_INL
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace roundel::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Highway moves a single lane through a typed pointer, which would have to be aligned.
template <class D>
HWY_INLINE hn::Vec<D> load_lanes(D d, const std::byte* from) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    hn::TFromD<D> lane;
    std::memcpy(&lane, from, sizeof lane);
    return hn::Set(d, lane);
  } else {
    return hn::LoadU(d, reinterpret_cast<const hn::TFromD<D>*>(from));
  }
}

template <class V>
HWY_INLINE void store(V lanes, std::byte* to) {
  using D = hn::DFromV<V>;
  if constexpr (hn::MaxLanes(D()) == 1) {
    const hn::TFromD<D> lane = hn::GetLane(lanes);
    std::memcpy(to, &lane, sizeof lane);
  } else {
    hn::StoreU(lanes, D(), reinterpret_cast<hn::TFromD<D>*>(to));
  }
}

/// The format of a type that SIMD lanes hold as it is.
template <typename T>
struct Native {
  using Lane = T;
  static constexpr std::size_t kSize = sizeof(T);

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return load_lanes(d, from);
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> pack(D /*d*/, hn::Vec<D> lanes) {
    return lanes;
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> round(D /*d*/, hn::Vec<D> lanes) {
    return lanes;
  }
};

template <class D>
using Bits16 = hn::Rebind<std::uint16_t, D>;

/// The format of a 16-bit float, which is held in float lanes. `Codec` converts between the two.
template <class Codec>
struct Half {
  using Lane = float;
  static constexpr std::size_t kSize = 2;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return Codec::widen(d, load_lanes(Bits16<D>(), from));
  }
  template <class D>
  static HWY_INLINE hn::Vec<Bits16<D>> pack(D d, hn::Vec<D> lanes) {
    return Codec::narrow(d, lanes);
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> round(D d, hn::Vec<D> lanes) {
    return Codec::widen(d, Codec::narrow(d, lanes));
  }
};

/// Drops the low `kBits` bits, rounding to nearest and ties to even.
template <int kBits, class V>
HWY_INLINE V shift_right_rounded(V bits) {
  const hn::DFromV<V> d;
  const auto odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(d, 1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, odd), hn::Set(d, (1U << (kBits - 1)) - 1)));
}

/// Converts between bfloat16 and float.
struct BFloat16Codec {
  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, hn::Vec<Bits16<D>> half) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), half)));
  }
  template <class D>
  static HWY_INLINE hn::Vec<Bits16<D>> narrow(D /*d*/, hn::Vec<D> lanes) {
    const hn::RebindToUnsigned<D> du;
    const auto half = hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(lanes)), hn::Set(du, 0x7FC0),
                                     shift_right_rounded<16>(hn::BitCast(du, lanes)));
    return hn::DemoteTo(Bits16<D>(), hn::BitCast(hn::RebindToSigned<D>(), half));
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2  // these have F16C, which rounds as IEEE 754 asks

/// Converts between float16 and float with the CPU's own instructions.
struct Float16Codec {
  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, hn::Vec<Bits16<D>> half) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), half));
  }
  template <class D>
  static HWY_INLINE hn::Vec<Bits16<D>> narrow(D /*d*/, hn::Vec<D> lanes) {
    return hn::BitCast(Bits16<D>(), hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), lanes));
  }
};

#else

/// Converts between float16 and float by manipulating their bits.
struct Float16Codec {
  // The difference between the exponent biases, in a float's exponent field.
  static constexpr std::uint32_t kRebias = (127U - 15U) << 23;
  static constexpr std::int32_t kSmallestNormal = 0x400;
  static constexpr std::int32_t kInfinity = 0x7C00;
  static constexpr std::int32_t kQuietNaN = 0x7E00;

  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, hn::Vec<Bits16<D>> half) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::PromoteTo(di, half);
    const auto magnitude = hn::And(bits, hn::Set(di, 0x7FFF));
    const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), hn::Set(di, kRebias));
    const auto tiny = hn::BitCast(di, hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F)));
    auto wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kSmallestNormal)), tiny, normal);
    wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kInfinity)), wide,
                          hn::Add(normal, hn::Set(di, kRebias)));
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
  }

  template <class D>
  static HWY_INLINE hn::Vec<Bits16<D>> narrow(D d, hn::Vec<D> lanes) {
    const hn::RebindToUnsigned<D> du;
    const auto magnitude = hn::Abs(lanes);
    const auto bits = hn::BitCast(du, magnitude);
    const auto normal = shift_right_rounded<13>(hn::Sub(bits, hn::Set(du, kRebias)));
    // Floats next to 0.5 are spaced like subnormal halves, so the addition does the rounding.
    const auto pivot = hn::Set(d, 0.5F);
    const auto tiny = hn::Sub(hn::BitCast(du, hn::Add(magnitude, pivot)), hn::BitCast(du, pivot));
    const auto is_tiny = hn::RebindMask(du, hn::Lt(magnitude, hn::Set(d, 0x1p-14F)));
    auto half = hn::Min(hn::IfThenElse(is_tiny, tiny, normal), hn::Set(du, kInfinity));
    half = hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(lanes)), hn::Set(du, kQuietNaN), half);
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(du, lanes)), hn::Set(du, 0x8000));
    return hn::DemoteTo(Bits16<D>(), hn::BitCast(hn::RebindToSigned<D>(), hn::Or(half, sign)));
  }
};

#endif

using Float16 = Half<Float16Codec>;
using BFloat16 = Half<BFloat16Codec>;

}  // namespace roundel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
