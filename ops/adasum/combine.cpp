#include "ops/adasum/combine.hpp"

#include <Eigen/Core>
#include <cmath>
#include <limits>

namespace roundel::adasum {
namespace {

/// Calls `visit` with the two slices as Eigen vectors.
template <typename Visit>
auto with_vectors(const Pair& pair, Visit visit) {
  const auto as = [&]<typename T>(T /*unused*/) {
    using Vector = Eigen::Map<Eigen::VectorX<T>>;
    const auto size = static_cast<Eigen::Index>(pair.a.size() / sizeof(T));
    return visit(Vector(reinterpret_cast<T*>(pair.a.data()), size),
                 Vector(reinterpret_cast<T*>(pair.b.data()), size));
  };
  switch (pair.dtype) {
    case DType::kFloat16: return as(Eigen::half{});
    case DType::kBFloat16: return as(Eigen::bfloat16{});
    case DType::kFloat32: return as(float{});
    default: return as(double{});
  }
}

double coefficient(double dot, double squared_norm) {
  const bool is_zero = squared_norm < std::sqrt(std::numeric_limits<double>::min());
  return is_zero ? 1 : 1 - dot / (2 * squared_norm);
}

}  // namespace

Products products_of(const Pair& pair) {
  return with_vectors(pair, [](auto a, auto b) {
    const auto& wide_a = a.template cast<double>();
    const auto& wide_b = b.template cast<double>();
    return Products{wide_a.squaredNorm(), wide_a.dot(wide_b), wide_b.squaredNorm()};
  });
}

void combine(const Pair& pair, const Products& whole) {
  with_vectors(pair, [&whole](auto a, auto b) {
    a = (coefficient(whole.ab, whole.aa) * a.template cast<double>() +
         coefficient(whole.ab, whole.bb) * b.template cast<double>())
            .template cast<typename decltype(a)::Scalar>();
  });
}

}  // namespace roundel::adasum
