#include "ops/cpu/reduce.hpp"

#include <array>
#include <cstring>
#include <limits>

namespace roundel::cpu {
namespace {

__extension__ using Int128 = __int128;

constexpr std::size_t kBlock = 512;  // elements that reduce_wide() handles at a time

/// Calls `visit` with a zero of the type of `size` bytes that has Wide's signedness.
template <typename Wide, typename Visit>
void with_type_of_size(std::size_t size, Visit visit) {
  constexpr bool kSigned = std::is_signed_v<Wide>;
  switch (size) {
    case 1: return visit(std::conditional_t<kSigned, std::int8_t, std::uint8_t>{});
    case 2: return visit(std::conditional_t<kSigned, std::int16_t, std::uint16_t>{});
    case 4: return visit(std::conditional_t<kSigned, std::int32_t, std::uint32_t>{});
    default: return visit(Wide{});
  }
}

template <typename T>
T saturate(double value) {
  using Limits = std::numeric_limits<T>;
  if (value <= static_cast<double>(Limits::min())) return Limits::min();
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return static_cast<T>(value);
}

template <typename Wide>
void load(const Reduction& reduction, const std::byte* source, std::span<Wide> terms) {
  const double prescale = reduction.prescale;
  with_type_of_size<Wide>(size_of(reduction.input), [&]<typename T>(T value) {
    for (std::size_t i = 0; i < terms.size(); ++i) {
      std::memcpy(&value, source + i * sizeof(T), sizeof(T));
      if (prescale != 1.0) value = saturate<T>(static_cast<double>(value) * prescale);
      terms[i] = value;  // NOLINT(bugprone-signed-char-misuse): a number, not a character
    }
  });
}

template <typename Wide>
Wide combine(Combine how, Wide total, Wide next) {
  const auto left = static_cast<std::uint64_t>(total);
  const auto right = static_cast<std::uint64_t>(next);
  switch (how) {
    case Combine::kMin: return std::min(total, next);
    case Combine::kMax: return std::max(total, next);
    case Combine::kProduct: return static_cast<Wide>(left * right);
    case Combine::kAnd: return static_cast<Wide>(left & right);
    case Combine::kOr: return static_cast<Wide>(left | right);
    case Combine::kXor: return static_cast<Wide>(left ^ right);
    default: return static_cast<Wide>(left + right);
  }
}

template <typename Wide>
void store(const Reduction& reduction, std::span<Wide> totals, std::byte* output) {
  const bool scaled = reduction.postscale != 1.0;
  const double factor = reduction.total_factor();
  // A plain average divides exactly; 1/N as a double would lose bits and can be off by one.
  if (!scaled && reduction.divisor != 1) {
    for (Wide& total : totals) total /= static_cast<Wide>(reduction.divisor);
  }
  with_type_of_size<Wide>(size_of(reduction.output), [&]<typename T>(T value) {
    for (std::size_t i = 0; i < totals.size(); ++i) {
      value =
          scaled ? saturate<T>(static_cast<double>(totals[i]) * factor) : static_cast<T>(totals[i]);
      std::memcpy(output + i * sizeof(T), &value, sizeof(T));
    }
  });
}

template <typename Wide>
void reduce_in(const Reduction& reduction, Sources sources, std::byte* output, std::size_t count) {
  std::array<Wide, kBlock> totals;
  std::array<Wide, kBlock> terms;
  for (std::size_t first = 0; first < count; first += kBlock) {
    const std::size_t size = std::min(kBlock, count - first);
    const std::size_t offset = first * size_of(reduction.input);
    load<Wide>(reduction, sources[0] + offset, {totals.data(), size});
    for (const std::byte* source : sources.subspan(1)) {
      load<Wide>(reduction, source + offset, {terms.data(), size});
      for (std::size_t i = 0; i < size; ++i) {
        totals[i] = combine(reduction.combine, totals[i], terms[i]);
      }
    }
    store<Wide>(reduction, {totals.data(), size}, output + first * size_of(reduction.output));
  }
}

/// Turns the total of an average of 64-bit integers into the result.
template <typename T>
T divide_total(const Reduction& reduction, Int128 total) {
  if (reduction.postscale != 1.0) {
    return saturate<T>(static_cast<double>(total) * reduction.total_factor());
  }
  // Most totals fit in 64 bits, where division is faster.
  const auto narrow = static_cast<T>(total);
  return narrow == total ? narrow / static_cast<T>(reduction.divisor)
                         : static_cast<T>(total / reduction.divisor);
}

/// An average of 64-bit integers, or a stage of one, in which case In, Out or both are Int128.
template <typename In, typename Out>
void average_as(const Reduction& reduction, Sources sources, std::byte* output, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    Int128 total = 0;
    for (const std::byte* source : sources) {
      In term;
      std::memcpy(&term, source + i * sizeof term, sizeof term);
      if constexpr (!std::is_same_v<In, Int128>) {
        const double prescale = reduction.prescale;
        if (prescale != 1.0) term = saturate<In>(static_cast<double>(term) * prescale);
      }
      total += term;
    }
    if constexpr (std::is_same_v<Out, Int128>) {
      std::memcpy(output + i * sizeof total, &total, sizeof total);
    } else {
      const Out result = divide_total<Out>(reduction, total);
      std::memcpy(output + i * sizeof result, &result, sizeof result);
    }
  }
}

template <typename T>
void average_in_128_bits(Reduction reduction, Sources sources, std::byte* output,
                         std::size_t count) {
  if (reduction.input == kInt128 && reduction.output == kInt128) {
    return average_as<Int128, Int128>(reduction, sources, output, count);
  }
  if (reduction.input == kInt128) return average_as<Int128, T>(reduction, sources, output, count);
  if (reduction.output == kInt128) return average_as<T, Int128>(reduction, sources, output, count);
  average_as<T, T>(reduction, sources, output, count);
}

/// reduce() for integers that are scaled, averaged, multiplied or combined bit by bit, carried out
/// in 64 or 128 bits. Scaling truncates toward zero and saturates; sums and products wrap.
void reduce_wide(const Reduction& reduction, Sources sources, std::byte* output, std::byte* mirror,
                 std::size_t count) {
  if (reduction.accumulator() == kInt128) {
    if (reduction.input == DType::kUInt64 || reduction.output == DType::kUInt64) {
      average_in_128_bits<std::uint64_t>(reduction, sources, output, count);
    } else {
      average_in_128_bits<std::int64_t>(reduction, sources, output, count);
    }
  } else if (info(reduction.input).category == Category::kSigned) {
    reduce_in<std::int64_t>(reduction, sources, output, count);
  } else {
    reduce_in<std::uint64_t>(reduction, sources, output, count);
  }
  if (mirror != nullptr) std::memcpy(mirror, output, count * size_of(reduction.output));
}

}  // namespace

void reduce(const Reduction& reduction, Sources sources, std::byte* output, Sharing sharing,
            std::size_t count) {
  const bool plain = reduction.is_plain();
  if (plain && sources.size() == 1 && sources[0] == output && sharing.mirror == nullptr) return;
  const Combine how = reduction.combine;
  const bool has_vectors = reduction.input != kInt128 &&
                           (how == Combine::kSum || how == Combine::kMin || how == Combine::kMax);
  if (is_integer(reduction.input) && !(plain && has_vectors)) {
    reduce_wide(reduction, sources, output, sharing.mirror, count);
  } else {
    reduce_simd(reduction, sources, output, sharing, count);
  }
}

void reduce_lists(const Reduction& reduction, std::span<const std::byte*> sources, std::size_t own,
                  ListPosition input, ListPosition output, Sharing sharing, std::size_t count) {
  const std::size_t input_size = size_of(reduction.input);
  const std::size_t output_size = size_of(reduction.output);
  for (std::size_t done = 0; done < count;) {
    const auto from = input.list->run_at((input.element + done) * input_size);
    const auto to = output.list->run_at((output.element + done) * output_size);
    const std::size_t run =
        std::min({from.size() / input_size, to.size() / output_size, count - done});
    sources[own] = from.data();
    reduce(reduction, sources, to.data(), sharing, run);
    for (const std::byte*& source : sources) source += run * input_size;
    if (sharing.mirror != nullptr) sharing.mirror += run * output_size;
    done += run;
  }
}

}  // namespace roundel::cpu
