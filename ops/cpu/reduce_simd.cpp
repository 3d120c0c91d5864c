// The SIMD kernels of reduce.hpp, and the choice among instruction sets.
#include "ops/cpu/reduce.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <tuple>

#include "ops/buffer.hpp"
#include "ops/cpu/prefetch.hpp"

// Highway compiles the rest of this file once for each instruction set. These four are enough for
// work that is bound by memory.
#if defined(__x86_64__) && !defined(HWY_COMPILE_ONLY_STATIC)
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_COMPILE_ONLY_STATIC 1
#endif
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/reduce_simd.cpp"
#include <hwy/foreach_target.h>  // must come before highway.h

#include <hwy/highway.h>

#include "ops/cpu/formats_inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace roundel::cpu::HWY_NAMESPACE {

/// The arguments of reduce().
struct ReduceArguments {
  const Reduction& reduction;
  Sources sources;
  std::byte* output;
  Sharing sharing;
  std::size_t count;
};

template <Combine kCombine, class V>
HWY_INLINE V combine(V total, V next) {
  if constexpr (kCombine == Combine::kSum) {
    return hn::Add(total, next);
  } else if constexpr (kCombine == Combine::kProduct) {
    return hn::Mul(total, next);
  } else if constexpr (hwy::IsFloat<hn::TFromD<hn::DFromV<V>>>()) {
    // A NaN on any rank must reach the result, and Min and Max differ on that between targets.
    const auto better = kCombine == Combine::kMin ? hn::Lt(next, total) : hn::Lt(total, next);
    return hn::IfThenElse(hn::Or(better, hn::IsNaN(next)), next, total);
  } else {
    return kCombine == Combine::kMin ? hn::Min(total, next) : hn::Max(total, next);
  }
}

template <class In, class D>
HWY_INLINE hn::Vec<D> load_term(D d, const std::byte* source, bool scaled, hn::Vec<D> prescale) {
  const auto value = In::load(d, source);
  if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
    if (scaled) return In::round(d, hn::Mul(value, prescale));
  }
  return value;
}

template <class V>
HWY_INLINE auto is_finite(V values) {
  const hn::DFromV<V> d;
  return hn::Le(hn::Abs(values), hn::Set(d, std::numeric_limits<hn::TFromD<decltype(d)>>::max()));
}

/// The sum of the vectors at byte `at`, each multiplied by `shrink` first.
template <class In, class D>
HWY_INLINE hn::Vec<D> shrunk_sum(D d, const ReduceArguments& args, std::size_t at,
                                 hn::TFromD<D> shrink) {
  const auto prescale = hn::Set(d, static_cast<hn::TFromD<D>>(args.reduction.prescale));
  const auto term_of = [&](const std::byte* source) HWY_ATTR {
    return hn::Mul(load_term<In>(d, source + at, true, prescale), hn::Set(d, shrink));
  };
  auto total = term_of(args.sources.front());
  for (const std::byte* source : args.sources.subspan(1)) total = hn::Add(total, term_of(source));
  return total;
}

/// Computes and stores the average at element `i`, where some lane of it is not finite. Those lanes
/// are summed again with each term divided by a power of two, so that the sum cannot overflow. The
/// others are not, since tiny terms would underflow.
template <class In, class Out, class D>
HWY_NOINLINE void average_with_headroom(D d, const ReduceArguments& args, std::size_t i) {
  using Lane = hn::TFromD<D>;
  const Reduction& reduction = args.reduction;
  const auto headroom = static_cast<Lane>(reduction.headroom_for(args.sources.size()));
  const auto factor = static_cast<Lane>(reduction.total_factor());
  const auto plain = hn::Mul(shrunk_sum<In>(d, args, i * In::kSize, 1), hn::Set(d, factor));
  const auto total = shrunk_sum<In>(d, args, i * In::kSize, 1 / headroom);
  auto average = hn::Mul(total, hn::Set(d, factor * headroom));
  if (reduction.postscale == 1.0) {
    // The average of finite terms is finite, though the rounding of 1/N can push it past the limit.
    const auto most = hn::Set(d, std::numeric_limits<Lane>::max());
    average =
        hn::IfThenElse(is_finite(total), hn::Max(hn::Min(average, most), hn::Neg(most)), average);
  }
  const auto packed = Out::pack(d, hn::IfThenElse(is_finite(plain), plain, average));
  store(packed, args.output + i * Out::kSize);
  if (args.sharing.mirror != nullptr) store(packed, args.sharing.mirror + i * Out::kSize);
}

/// Reduces whole vectors from element `first` on. Returns the first element that is left over.
template <class In, class Out, Combine kCombine, class D>
std::size_t reduce_vectors(D d, const ReduceArguments& args, std::size_t first) {
  using Lane = hn::TFromD<D>;
  const Reduction& reduction = args.reduction;
  // Locals, because the compiler must assume that a store through std::byte* changes `args`.
  const auto [sources, output, mirror, count] =
      std::tuple(args.sources, args.output, args.sharing.mirror, args.count);
  const std::byte* const head = sources.front();
  const std::byte* const tail = sources.back();
  const auto overwrites = [kept = args.sharing.overwrites_all_but](std::size_t source) {
    return kept.has_value() && kept != source;
  };
  const bool overwrites_head = overwrites(0);
  const bool overwrites_tail = overwrites(sources.size() - 1);
  const bool scales_terms = reduction.prescale != 1.0;
  const bool scales_total = reduction.scales_total();
  const auto prescale = hn::Set(d, static_cast<Lane>(reduction.prescale));
  const auto postscale = hn::Set(d, static_cast<Lane>(reduction.total_factor()));
  const bool averages = reduction.divisor != 1;

  const std::size_t end = count - (count - first) % hn::Lanes(d);
  for (std::size_t i = first; i < end; i += hn::Lanes(d)) {
    const std::size_t at = i * In::kSize;
    overwrites_head ? prefetch_for_write(head + at) : prefetch_for_read(head + at);
    overwrites_tail ? prefetch_for_write(tail + at) : prefetch_for_read(tail + at);
    auto total = load_term<In>(d, head + at, scales_terms, prescale);
    for (std::size_t s = 1; HWY_UNLIKELY(s + 1 < sources.size()); ++s) {
      overwrites(s) ? prefetch_for_write(sources[s] + at) : prefetch_for_read(sources[s] + at);
      total = combine<kCombine>(total, load_term<In>(d, sources[s] + at, scales_terms, prescale));
    }
    if (HWY_LIKELY(sources.size() > 1)) {
      total = combine<kCombine>(total, load_term<In>(d, tail + at, scales_terms, prescale));
    }
    if constexpr (hwy::IsFloat<Lane>()) {
      if (scales_total) total = hn::Mul(total, postscale);
      if constexpr (kCombine == Combine::kSum) {
        if (averages && HWY_UNLIKELY(!hn::AllTrue(d, is_finite(total)))) {
          average_with_headroom<In, Out>(d, args, i);
          continue;
        }
      }
    }
    const auto packed = Out::pack(d, total);
    store(packed, output + i * Out::kSize);
    if (mirror != nullptr) store(packed, mirror + i * Out::kSize);
  }
  return end;
}

template <class In, class Out, Combine kCombine>
void reduce_all(const ReduceArguments& args) {
  using Lane = typename In::Lane;
  const hn::ScalableTag<Lane> whole;
  const std::size_t done = reduce_vectors<In, Out, kCombine>(whole, args, 0);
  reduce_vectors<In, Out, kCombine>(hn::CappedTag<Lane, 1>(), args, done);
}

template <class In, class Out = In>
void reduce_as(const ReduceArguments& args) {
  switch (args.reduction.combine) {
    case Combine::kSum: return reduce_all<In, Out, Combine::kSum>(args);
    case Combine::kMin: return reduce_all<In, Out, Combine::kMin>(args);
    case Combine::kMax: return reduce_all<In, Out, Combine::kMax>(args);
    case Combine::kAdasum:
    case Combine::kAnd:
    case Combine::kOr:
    case Combine::kXor: throw std::logic_error("this op has no SIMD kernel");
    case Combine::kProduct:
      if constexpr (hwy::IsFloat<typename In::Lane>()) reduce_all<In, Out, Combine::kProduct>(args);
  }
}

template <class Half>
void reduce_half(const ReduceArguments& args) {
  if (args.reduction.input == DType::kFloat32) return reduce_as<Native<float>, Half>(args);
  if (args.reduction.output == DType::kFloat32) return reduce_as<Half, Native<float>>(args);
  reduce_as<Half>(args);
}

void reduce_on_target(const Reduction& reduction, Sources sources, std::byte* output,
                      Sharing sharing, std::size_t count) {
  const ReduceArguments args{reduction, sources, output, sharing, count};
  switch (reduction.input == DType::kFloat32 ? reduction.output : reduction.input) {
    case DType::kInt8: return reduce_as<Native<std::int8_t>>(args);
    case DType::kUInt8: return reduce_as<Native<std::uint8_t>>(args);
    case DType::kInt16: return reduce_as<Native<std::int16_t>>(args);
    case DType::kUInt16: return reduce_as<Native<std::uint16_t>>(args);
    case DType::kInt32: return reduce_as<Native<std::int32_t>>(args);
    case DType::kUInt32: return reduce_as<Native<std::uint32_t>>(args);
    case DType::kInt64: return reduce_as<Native<std::int64_t>>(args);
    case DType::kUInt64: return reduce_as<Native<std::uint64_t>>(args);
    case DType::kFloat16: return reduce_half<Float16>(args);
    case DType::kBFloat16: return reduce_half<BFloat16>(args);
    case DType::kFloat32: return reduce_as<Native<float>>(args);
    case DType::kFloat64: return reduce_as<Native<double>>(args);
    default: throw std::logic_error("Reduction::of lowers bool and complex before any kernel");
  }
}

void exchange_on_target(std::byte* shared, const std::byte* source, std::byte* destination,
                        std::size_t size) {
  const hn::ScalableTag<std::uint8_t> d;
  std::size_t at = 0;
  for (; at + hn::Lanes(d) <= size; at += hn::Lanes(d)) {
    if (at % kCacheLine == 0) {
      prefetch_for_write(shared + at);
      prefetch_for_read(source + at);
    }
    store(load_lanes(d, shared + at), destination + at);
    store(load_lanes(d, source + at), shared + at);
  }
  std::memcpy(destination + at, shared + at, size - at);
  std::memcpy(shared + at, source + at, size - at);
}

const char* name_of_target() { return hwy::TargetName(HWY_TARGET); }

}  // namespace roundel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::cpu {
namespace {

/// The kernels as compiled for one instruction set.
struct Kernels {
  decltype(&simd_target) name;
  decltype(&reduce_simd) reduce;
  decltype(&cpu::exchange_bytes) exchange_bytes;
};

#define ROUNDEL_KERNELS(CHOOSE) \
  Kernels { CHOOSE(name_of_target), CHOOSE(reduce_on_target), CHOOSE(exchange_on_target) }

// The instruction sets that this CPU supports, best first. Highway's own dispatch is not used,
// because it is in a shared library that a wheel would then need on every host.
std::vector<Kernels> usable_kernels() {
  std::vector<Kernels> usable;
#if HWY_ARCH_X86
  __builtin_cpu_init();
  // Highway's targets may also use AES, F16C and the like, which every CPU with these features has.
  const bool sse4 = __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul");
  const bool avx2 = sse4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
                    __builtin_cpu_supports("fma");
  const bool avx3 = avx2 && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (avx3) usable.push_back(ROUNDEL_KERNELS(HWY_CHOOSE_AVX3));
  if (avx2) usable.push_back(ROUNDEL_KERNELS(HWY_CHOOSE_AVX2));
  if (sse4) usable.push_back(ROUNDEL_KERNELS(HWY_CHOOSE_SSE4));
  std::erase_if(usable, [](const Kernels& kernels) { return kernels.name == nullptr; });
#endif
  usable.push_back(ROUNDEL_KERNELS(HWY_STATIC_DISPATCH));
  return usable;
}

Kernels& kernels() {
  static Kernels chosen = usable_kernels().front();
  return chosen;
}

}  // namespace

void reduce_simd(const Reduction& reduction, Sources sources, std::byte* output, Sharing sharing,
                 std::size_t count) {
  kernels().reduce(reduction, sources, output, sharing, count);
}

void exchange_bytes(std::byte* shared, const std::byte* source, std::byte* destination,
                    std::size_t size) {
  if (source != nullptr && destination != nullptr) {
    return kernels().exchange_bytes(shared, source, destination, size);
  }
  if (destination != nullptr) std::memcpy(destination, shared, size);
  if (source != nullptr) std::memcpy(shared, source, size);
}

const char* simd_target() { return kernels().name(); }

std::vector<std::string_view> simd_targets() {
  std::vector<std::string_view> names;
  for (const Kernels& usable : usable_kernels()) names.emplace_back(usable.name());
  return names;
}

void use_simd_target(std::size_t index) { kernels() = usable_kernels().at(index); }

}  // namespace roundel::cpu
#endif
