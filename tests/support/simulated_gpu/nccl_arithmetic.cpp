#include "tests/support/simulated_gpu/nccl_arithmetic.hpp"

#include <Eigen/Core>
#include <cstring>

namespace roundel::test {
namespace {

using gpu::nccl::Op;
using gpu::nccl::Type;

template <typename Visit>
auto with_type(Type type, Visit visit) {
  switch (type) {
    case Type::kInt8: return visit(std::int8_t{});
    case Type::kUInt8: return visit(std::uint8_t{});
    case Type::kInt32: return visit(std::int32_t{});
    case Type::kUInt32: return visit(std::uint32_t{});
    case Type::kInt64: return visit(std::int64_t{});
    case Type::kUInt64: return visit(std::uint64_t{});
    case Type::kFloat16: return visit(Eigen::half{});
    case Type::kBFloat16: return visit(Eigen::bfloat16{});
    case Type::kFloat32: return visit(float{});
    default: return visit(double{});
  }
}

template <typename T>
T combine(Op op, T total, T term) {
  if (op == Op::kMin || op == Op::kMax) {
    const bool wins = op == Op::kMin ? term < total : term > total;
    return wins || std::isnan(static_cast<double>(total)) ? term : total;
  }
  if constexpr (std::is_integral_v<T>) {
    op == Op::kProduct ? __builtin_mul_overflow(total, term, &total)
                       : __builtin_add_overflow(total, term, &total);
    return total;
  } else {
    return op == Op::kProduct ? total * term : total + term;
  }
}

}  // namespace

std::size_t size_of(Type type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

std::string reduce_like_nccl(Type type, Op op, const std::vector<std::string>& terms) {
  std::string totals = terms.front();
  const std::size_t group_size = terms.size();
  with_type(type, [&]<typename T>(T total) {
    for (std::size_t at = 0; at < totals.size(); at += sizeof(T)) {
      for (std::size_t hop = 0; hop < group_size; ++hop) {
        const std::size_t group_rank = (at * group_size / totals.size() + hop) % group_size;
        T term;
        std::memcpy(static_cast<void*>(&term), &terms[group_rank][at], sizeof(T));
        total = hop == 0 ? term : combine(op, total, term);
      }
      std::memcpy(&totals[at], &total, sizeof(T));
    }
  });
  return totals;
}

}  // namespace roundel::test
