#include "tests/support/oracle.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "ops/dtype.hpp"

namespace roundel::test {
namespace {

/// Calls `visit` with a value of the dtype's scalar type: a complex number is two of them.
template <typename Visit>
auto with_scalar(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kInt8: return visit(std::int8_t{});
    case DType::kBool:
    case DType::kUInt8: return visit(std::uint8_t{});
    case DType::kInt16: return visit(std::int16_t{});
    case DType::kUInt16: return visit(std::uint16_t{});
    case DType::kInt32: return visit(std::int32_t{});
    case DType::kUInt32: return visit(std::uint32_t{});
    case DType::kInt64: return visit(std::int64_t{});
    case DType::kUInt64: return visit(std::uint64_t{});
    case DType::kFloat16: return visit(Eigen::half{});
    case DType::kBFloat16: return visit(Eigen::bfloat16{});
    case DType::kComplex64:
    case DType::kFloat32: return visit(float{});
    default: return visit(double{});
  }
}

template <typename T>
T element(const Bytes& bytes, std::size_t index) {
  T value;
  std::memcpy(static_cast<void*>(&value), &bytes[index * sizeof(T)], sizeof(T));
  return value;
}

template <typename T>
void set_element(Bytes& bytes, std::size_t index, T value) {
  std::memcpy(&bytes[index * sizeof(T)], &value, sizeof(T));
}

template <typename T>
T truncated(double value) {
  using Limits = std::numeric_limits<T>;
  return static_cast<T>(std::clamp<long double>(std::trunc(value), Limits::min(), Limits::max()));
}

template <typename T>
T reduce_integers(const Arithmetic& how, const std::vector<T>& values) {
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  __extension__ using Exact = __int128;
  Wide total = 0;
  Exact exact_sum = 0;
  for (std::size_t rank = 0; rank < values.size(); ++rank) {
    T value = values[rank];
    if (how.prescale != 1) value = truncated<T>(static_cast<double>(value) * how.prescale);
    const Wide term = value;  // NOLINT(bugprone-signed-char-misuse): a number, not a character
    exact_sum += term;
    if (rank == 0 || (how.op == ReduceOp::kMin && term < total) ||
        (how.op == ReduceOp::kMax && term > total)) {
      total = term;
    } else if (how.op == ReduceOp::kProduct) {
      __builtin_mul_overflow(total, term, &total);
    } else if (how.op == ReduceOp::kSum) {
      __builtin_add_overflow(total, term, &total);
    }
  }
  const bool averages = how.op == ReduceOp::kAverage;
  const Exact dividend = averages ? exact_sum : total;
  const Exact ranks = averages ? values.size() : 1;
  if (how.postscale == 1) return static_cast<T>(dividend / ranks);
  return truncated<T>(static_cast<double>(dividend) * (how.postscale / static_cast<double>(ranks)));
}

template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename Wide>
Wide combined(ReduceOp op, Wide total, Wide term) {
  if (op == ReduceOp::kMin) return std::isnan(term) || term < total ? term : total;
  if (op == ReduceOp::kMax) return std::isnan(term) || term > total ? term : total;
  return op == ReduceOp::kProduct ? total * term : total + term;
}

/// Combines the first half of the totals with the rest. The first half has the odd one.
template <typename Wide>
Wide pairwise(ReduceOp op, std::span<const Wide> totals) {  // NOLINT(misc-no-recursion)
  if (totals.size() == 1) return totals.front();
  const std::size_t half = totals.size() - totals.size() / 2;
  return combined(op, pairwise(op, totals.first(half)), pairwise(op, totals.subspan(half)));
}

/// Combines the prescaled terms, each divided by `unit`: within each host, and then pairwise.
template <typename T>
Accumulator<T> total_of(const Arithmetic& how, const std::vector<T>& values, Accumulator<T> unit) {
  using Wide = Accumulator<T>;
  std::vector<int> hosts;
  std::vector<Wide> totals;
  for (std::size_t rank = 0; rank < values.size(); ++rank) {
    const auto scaled =
        static_cast<T>(static_cast<Wide>(values[rank]) * static_cast<Wide>(how.prescale));
    const Wide term = static_cast<Wide>(scaled) / unit;
    const int host = how.hosts.empty() ? 0 : how.hosts[rank];
    const auto index = static_cast<std::size_t>(std::ranges::find(hosts, host) - hosts.begin());
    if (index < hosts.size()) {
      totals[index] = combined(how.op, totals[index], term);
    } else {
      hosts.push_back(host);
      totals.push_back(term);
    }
  }
  return pairwise<Wide>(how.op, totals);
}

template <typename T>
T reduce_floats(const Arithmetic& how, const std::vector<T>& values) {
  using Wide = Accumulator<T>;
  const double ranks = how.op == ReduceOp::kAverage ? static_cast<double>(values.size()) : 1;
  const auto factor = static_cast<Wide>(how.postscale / ranks);
  const Wide result = total_of(how, values, 1) * factor;
  if (how.op != ReduceOp::kAverage || std::isfinite(result)) return static_cast<T>(result);
  // An average is computed as if the exponent had no upper limit. Counting in a large unit does so.
  constexpr Wide kUnit = 1 << 20;
  constexpr Wide kMost = std::numeric_limits<Wide>::max() / kUnit;
  const Wide units = total_of(how, values, kUnit) * factor;
  const bool must_fit = how.postscale == 1 && std::isfinite(units);
  return static_cast<T>((must_fit ? std::clamp(units, -kMost, kMost) : units) * kUnit);
}

}  // namespace

Bytes expected_reduction(DType dtype, const Arithmetic& arithmetic,
                         const std::vector<Bytes>& terms) {
  Bytes result(terms.front().size());
  with_scalar(dtype, [&]<typename T>(T /*type*/) {
    std::vector<T> values(terms.size());
    for (std::size_t index = 0; index < result.size() / sizeof(T); ++index) {
      for (std::size_t rank = 0; rank < terms.size(); ++rank) {
        values[rank] = element<T>(terms[rank], index);
      }
      if constexpr (!std::is_integral_v<T>) {
        set_element(result, index, reduce_floats(arithmetic, values));
      } else if (dtype == DType::kBool) {
        const auto trues = std::count(values.begin(), values.end(), 1);
        const bool any = arithmetic.op == ReduceOp::kSum || arithmetic.op == ReduceOp::kMax;
        set_element(result, index, any ? trues > 0 : trues == std::ssize(values));
      } else {
        set_element(result, index, reduce_integers(arithmetic, values));
      }
    }
  });
  return result;
}

bool same_elements(DType dtype, const Bytes& left, const Bytes& right) {
  return left.size() == right.size() && with_scalar(dtype, [&]<typename T>(T /*type*/) {
           for (std::size_t index = 0; index < left.size() / sizeof(T); ++index) {
             const bool both_nan = std::isnan(static_cast<double>(element<T>(left, index))) &&
                                   std::isnan(static_cast<double>(element<T>(right, index)));
             const std::size_t at = index * sizeof(T);
             if (!both_nan && std::memcmp(&left[at], &right[at], sizeof(T)) != 0) return false;
           }
           return true;
         });
}

Bytes arbitrary_elements(DType dtype, std::size_t count, std::mt19937_64& random) {
  Bytes bytes(count * size_of(dtype));
  for (std::byte& byte : bytes) {
    byte = static_cast<std::byte>(random() % (dtype == DType::kBool ? 2 : 256));
  }
  return bytes;
}

void avoid_underflow(DType dtype, Bytes& elements) {
  with_scalar(dtype, [&]<typename T>(T /*type*/) {
    for (std::size_t end = sizeof(T); !std::is_integral_v<T> && end <= elements.size();
         end += sizeof(T)) {
      elements[end - 1] |= std::byte{0x20};  // the exponent's second highest bit
    }
  });
}

Bytes exact_elements(DType dtype, std::size_t count, std::mt19937_64& random) {
  Bytes bytes = arbitrary_elements(dtype, count, random);
  with_scalar(dtype, [&]<typename T>(T /*type*/) {
    for (std::size_t index = 0; !std::is_integral_v<T> && index < bytes.size() / sizeof(T);
         ++index) {
      set_element(bytes, index, static_cast<T>(static_cast<float>(random() % 7) - 3));
    }
  });
  return bytes;
}

}  // namespace roundel::test
