// The batched kernels, which pack many tensors into the fusion buffer or unpack them from it, and
// scale and cast on the way. One launch handles a *batch* of *runs*, each a contiguous array. A run
// is cut into *tiles*, and each thread block handles one tile.
//
// Threads load and store 16 bytes at a time. Only the last few elements of a run go one by one, as
// does a whole run whose address is not a multiple of 16, such as an odd slice of a tensor.
#pragma once

#include "ops/nccl/kernels/conversion.hpp"

namespace roundel::gpu {

/// Consecutive elements in a thread's registers: one, or enough to fill whole WidestWords.
template <typename T, std::uint32_t Count>
struct Lanes {
  static constexpr std::uint32_t kWords = Count * sizeof(T) / sizeof(WidestWord);

  static ROUNDEL_HOST_DEVICE Lanes load(const T* from) {
    if constexpr (Count == 1) {
      return {{*from}};
    } else {
      Lanes<WidestWord, kWords> words;
      for (std::uint32_t i = 0; i < kWords; ++i) {
        words.at[i] = reinterpret_cast<const WidestWord*>(from)[i];
      }
      return same_bits<Lanes>(words);
    }
  }

  ROUNDEL_HOST_DEVICE void store(T* to) const {
    if constexpr (Count == 1) {
      *to = at[0];
    } else {
      const auto words = same_bits<Lanes<WidestWord, kWords>>(*this);
      for (std::uint32_t i = 0; i < kWords; ++i) reinterpret_cast<WidestWord*>(to)[i] = words.at[i];
    }
  }

  T at[Count];  // NOLINT(modernize-avoid-c-arrays): device code
};

/// The base of the types below, each of which is one kernel. A kernel calls read() for some
/// elements, and then apply() for each.
template <typename FromType, typename ToType>
struct Elementwise {
  using From = FromType;
  using To = ToType;

  /// The elements of a *vector*, which is 16 bytes of the narrower type.
  static constexpr std::uint32_t kVector =
      sizeof(WidestWord) / (sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  /// The vectors that each thread handles: enough bytes in flight to saturate the memory bus.
  static constexpr std::uint32_t kVectors = sizeof(From) == sizeof(To) ? 2 : 1;
  static constexpr std::uint32_t kTile = kBlockThreads * kVectors * kVector;

  template <std::uint32_t Count>
  static ROUNDEL_HOST_DEVICE auto read(const Conversion& /*how*/, const From* from) {
    return Lanes<From, Count>::load(from);
  }
};

template <typename Word>
struct Copy : Elementwise<Word, Word> {
  static ROUNDEL_HOST_DEVICE Word apply(const Conversion& /*how*/, Word word) { return word; }
};

struct Fill : Elementwise<std::uint64_t, std::uint64_t> {
  static ROUNDEL_HOST_DEVICE To apply(const Conversion& how, From /*word*/) { return how.filler; }
};

template <typename T, typename Wire>
struct Pack : Elementwise<T, Wire> {
  static ROUNDEL_HOST_DEVICE Wire apply(const Conversion& how, T value) {
    return how.pack<Wire>(value);
  }
};

template <typename T, typename Wire>
struct Unpack : Elementwise<Wire, T> {
  static ROUNDEL_HOST_DEVICE T apply(const Conversion& how, Wire total) {
    return how.unpack<T>(total);
  }
};

template <typename Half>
struct Add : Elementwise<Half, Half> {
  template <std::uint32_t Count>
  static ROUNDEL_HOST_DEVICE auto read(const Conversion& how, const Half* from) {
    Lanes<float, Count> totals;
    for (float& total : totals.at) total = -0.0F;  // since -0 + -0 is -0, and 0 + -0 is not
    for (std::size_t term = 0; term < how.terms; ++term) {
      const auto values = Lanes<Half, Count>::load(from + term * how.term_stride);
      for (std::uint32_t i = 0; i < Count; ++i) totals.at[i] += widen(values.at[i]) * how.shrink;
    }
    return totals;
  }
  static ROUNDEL_HOST_DEVICE Half apply(const Conversion& how, float total) {
    return how.unpack<Half>(total);
  }
};

template <typename T, typename Wire, typename Visit>
auto with_kernel_between(const Conversion& how, Visit visit) {
  return how.mode == Conversion::Mode::kPack ? visit(Pack<T, Wire>()) : visit(Unpack<T, Wire>());
}

template <typename T, typename Visit>
auto with_integer_kernel(const Conversion& how, Visit visit) {
  constexpr bool kSigned = std::is_signed_v<T>;
  using Int32 = std::conditional_t<kSigned, std::int32_t, std::uint32_t>;
  using Int64 = std::conditional_t<kSigned, std::int64_t, std::uint64_t>;
  if constexpr (sizeof(T) < 8) {
    if (how.wire != DType::kInt64 && how.wire != DType::kUInt64) {
      return with_kernel_between<T, std::conditional_t<sizeof(T) == 2, Int32, T>>(how, visit);
    }
  } else if (how.wire == kInt128) {
    return with_kernel_between<T, Limbs>(how, visit);
  }
  return with_kernel_between<T, Int64>(how, visit);
}

template <typename T, typename Visit>
auto with_float_kernel(const Conversion& how, Visit visit) {
  if constexpr (sizeof(T) == 2) {
    if (how.mode == Conversion::Mode::kAdd) return visit(Add<T>());
    if (how.wire == DType::kFloat32) return with_kernel_between<T, float>(how, visit);
  }
  if (how.wire == how.tensor) return with_kernel_between<T, T>(how, visit);
  return with_kernel_between<T, KeyOf<Widened<T>>>(how, visit);
}

/// Calls `visit` with a value of the kernel that does the conversion, and returns its result.
template <typename Visit>
auto with_kernel(const Conversion& how, Visit visit) {
  if (how.mode == Conversion::Mode::kCopy) {
    if (how.word_size == 1) return visit(Copy<std::uint8_t>());
    if (how.word_size == 2) return visit(Copy<std::uint16_t>());
    return how.word_size == 4 ? visit(Copy<std::uint32_t>()) : visit(Copy<std::uint64_t>());
  }
  if (how.mode == Conversion::Mode::kFill) return visit(Fill());
  switch (how.tensor) {
    case DType::kInt8: return with_integer_kernel<std::int8_t>(how, visit);
    case DType::kUInt8: return with_integer_kernel<std::uint8_t>(how, visit);
    case DType::kInt16: return with_integer_kernel<std::int16_t>(how, visit);
    case DType::kUInt16: return with_integer_kernel<std::uint16_t>(how, visit);
    case DType::kInt32: return with_integer_kernel<std::int32_t>(how, visit);
    case DType::kUInt32: return with_integer_kernel<std::uint32_t>(how, visit);
    case DType::kInt64: return with_integer_kernel<std::int64_t>(how, visit);
    case DType::kUInt64: return with_integer_kernel<std::uint64_t>(how, visit);
    case DType::kFloat16: return with_float_kernel<Float16>(how, visit);
    case DType::kBFloat16: return with_float_kernel<BFloat16>(how, visit);
    case DType::kFloat32: return with_float_kernel<float>(how, visit);
    default: return with_float_kernel<double>(how, visit);
  }
}

/// The sizes of a kernel's elements in bytes, and of its tiles in elements.
struct KernelSizes {
  static KernelSizes of(const Conversion& how) {
    return with_kernel(how, [](auto kernel) {
      using Kernel = decltype(kernel);
      return KernelSizes{sizeof(typename Kernel::From), sizeof(typename Kernel::To), Kernel::kTile};
    });
  }

  std::size_t from;
  std::size_t to;
  std::uint32_t tile;
};

/// One thread's share of a tile of `count` elements. Neighbouring threads take neighbouring
/// vectors, so that a warp's accesses are coalesced. `to` may be `from`.
template <typename Kernel>
ROUNDEL_HOST_DEVICE void convert_tile(const Conversion& how, const typename Kernel::From* from,
                                      typename Kernel::To* to, std::uint32_t count,
                                      std::uint32_t thread) {
  constexpr std::uint32_t kVector = Kernel::kVector;
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
  const std::uint32_t in_vectors =
      addresses % sizeof(WidestWord) == 0 ? count - count % kVector : 0;

  Lanes<decltype(Kernel::template read<kVector>(how, from)), Kernel::kVectors> loaded{};
  for (std::uint32_t i = 0; i < Kernel::kVectors; ++i) {
    const std::uint32_t first = (thread + i * kBlockThreads) * kVector;
    if (first < in_vectors) loaded.at[i] = Kernel::template read<kVector>(how, from + first);
  }
  ROUNDEL_UNROLL
  for (std::uint32_t i = 0; i < Kernel::kVectors; ++i) {
    const std::uint32_t first = (thread + i * kBlockThreads) * kVector;
    if (first >= in_vectors) break;
    Lanes<typename Kernel::To, kVector> results;
    ROUNDEL_UNROLL
    for (std::uint32_t lane = 0; lane < kVector; ++lane) {
      results.at[lane] = Kernel::apply(how, loaded.at[i].at[lane]);
    }
    results.store(to + first);
  }
  ROUNDEL_DO_NOT_UNROLL
  for (std::uint32_t index = in_vectors + thread; index < count; index += kBlockThreads) {
    to[index] = Kernel::apply(how, Kernel::template read<1>(how, from + index).at[0]);
  }
}

/// A batched kernel's only parameter: a conversion, and the runs to apply it to. A plain value.
struct ConvertBatch {
  /// A run, and the index of its first tile in the batch.
  struct TiledRun {
    const void* from;
    void* to;
    std::uint32_t count;  // from 1 to kLongestRun
    std::uint32_t first_tile;
  };

  static constexpr std::uint32_t kMostRuns = 168;
  static constexpr std::uint32_t kLongestRun = 1U << 30;

  Conversion conversion;
  std::uint32_t size = 0;
  std::uint32_t tiles = 0;
  TiledRun runs[kMostRuns] = {};  // NOLINT(modernize-avoid-c-arrays): device code

  /// Appends a run. `tile` is the KernelSizes::tile of the conversion.
  void add(const void* from, void* to, std::uint32_t count, std::uint32_t tile) {
    runs[size++] = {from, to, count, tiles};
    tiles += (count + tile - 1) / tile;
  }

  [[nodiscard]] std::uint32_t blocks() const { return tiles; }

  /// `Kernel` must be the one that with_kernel() gives for the conversion.
  template <typename Kernel>
  ROUNDEL_HOST_DEVICE void run(std::uint32_t block, std::uint32_t thread) const {
    // A binary search finds the run that contains this block's tile.
    std::uint32_t low = 0;
    for (std::uint32_t high = size; high - low > 1;) {
      const std::uint32_t middle = (low + high) / 2;
      if (runs[middle].first_tile <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    const TiledRun& own = runs[low];
    const std::uint32_t first = (block - own.first_tile) * Kernel::kTile;
    const std::uint32_t left = own.count - first;
    convert_tile<Kernel>(conversion, static_cast<const typename Kernel::From*>(own.from) + first,
                         static_cast<typename Kernel::To*>(own.to) + first,
                         left < Kernel::kTile ? left : Kernel::kTile, thread);
  }
};

static_assert(sizeof(ConvertBatch) <= kMostParameterBytes);

}  // namespace roundel::gpu
