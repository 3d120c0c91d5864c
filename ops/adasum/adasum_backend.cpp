// Adasum of two vectors is (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b: orthogonal vectors add, and
// equal ones give themselves. More vectors are combined in pairs up a binary tree: (0, 1), (2, 3)
// and so on, with an odd one out passing to the next level.
//
// The allreduce has three phases, and a rank sends as many bytes as for a sum:
//   1. An alltoall gives each rank one slice of every rank's tensor.
//   2. Each rank combines its slices up the tree. The coefficients depend on the whole vectors,
//      so each level costs one small allreduce of the slices' dot products.
//   3. An allgather assembles the result.
#include "ops/adasum/adasum_backend.hpp"

#include <Eigen/Core>
#include <cmath>
#include <limits>

#include "ops/buffer.hpp"
#include "ops/cpu/reduce.hpp"

namespace roundel::adasum {
namespace {

/// The three dot products of vectors a and b. Those of the slices sum to those of the whole
/// vectors.
struct DotProducts {
  double aa = 0;
  double ab = 0;
  double bb = 0;
};

/// Corresponding slices of two vectors. `dtype` is a real float, and both slices are aligned to it.
struct SlicePair {
  DType dtype;
  std::span<std::byte> a;
  std::span<std::byte> b;
};

/// Calls `visit` with the two slices as Eigen vectors.
template <typename Visit>
auto with_vectors(const SlicePair& pair, Visit visit) {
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

DotProducts products_of(const SlicePair& pair) {
  return with_vectors(pair, [](const auto& a, const auto& b) {
    const auto& wide_a = a.template cast<double>();
    const auto& wide_b = b.template cast<double>();
    return DotProducts{wide_a.squaredNorm(), wide_a.dot(wide_b), wide_b.squaredNorm()};
  });
}

/// Overwrites `pair.a` with its slice of the result. `whole` has the whole vectors' dot products.
void combine(const SlicePair& pair, const DotProducts& whole) {
  with_vectors(pair, [&whole](auto a, const auto& b) {
    a = (coefficient(whole.ab, whole.aa) * a.template cast<double>() +
         coefficient(whole.ab, whole.bb) * b.template cast<double>())
            .template cast<typename decltype(a)::Scalar>();
  });
}

}  // namespace

Task AdasumBackend::adasum(Reduction reduction, const ByteList& input, const ByteList& output) {
  const DType dtype = reduction.input;
  const std::size_t group_size = subgroups_.host_of.size();
  const std::vector<ByteList> outgoing = input.split(group_size, size_of(dtype));
  const std::size_t size = outgoing[group_rank_].size();
  const Buffer received(group_size * size);
  Slices slices;
  std::vector<ByteList> incoming;
  for (std::size_t group_rank = 0; group_rank < group_size; ++group_rank) {
    slices.emplace_back(received.data() + group_rank * size, size);
    incoming.emplace_back(slices.back().data(), size);
  }
  co_await inner_->alltoall(outgoing, incoming);

  slices = average_subgroups(reduction, slices);
  while (slices.size() > 1) co_await combine_neighbours(dtype, slices);
  const std::byte* const result = slices.front().data();
  cpu::reduce({.input = dtype, .output = dtype, .postscale = reduction.postscale}, {&result, 1},
              slices.front().data(), {}, size / size_of(dtype));

  const ByteList own(slices.front().data(), size);
  const std::vector<ByteList> results = output.split(group_size, size_of(dtype));
  co_await inner_->allgather(own, results);
}

AdasumBackend::Slices AdasumBackend::average_subgroups(const Reduction& reduction,
                                                       const Slices& slices) const {
  Slices averages;
  for (const std::vector<std::size_t>& subgroup : subgroups_.members_on) {
    std::vector<const std::byte*> terms;
    terms.reserve(subgroup.size());
    for (const std::size_t group_rank : subgroup) terms.push_back(slices[group_rank].data());
    const std::span<std::byte> average = averages.emplace_back(slices[subgroup.front()]);
    cpu::reduce(Reduction::of(reduction.input, ReduceOp::kAverage, reduction.prescale, 1.0,
                              static_cast<int>(subgroup.size())),
                terms, average.data(), {}, average.size() / size_of(reduction.input));
  }
  return averages;
}

Task AdasumBackend::combine_neighbours(DType dtype, Slices& slices) {
  const auto pair = [&](std::size_t index) {
    return SlicePair{dtype, slices[2 * index], slices[2 * index + 1]};
  };
  std::vector<DotProducts> products(slices.size() / 2);
  for (std::size_t index = 0; index < products.size(); ++index) {
    products[index] = products_of(pair(index));
  }
  const ByteList numbers(products.data(), products.size() * sizeof(DotProducts));
  const Reduction sum{.input = DType::kFloat64, .output = DType::kFloat64};
  co_await inner_->allreduce(sum, numbers, numbers);
  for (std::size_t index = 0; index < products.size(); ++index) {
    combine(pair(index), products[index]);
  }
  const std::size_t left = slices.size() - products.size();
  for (std::size_t index = 0; index < left; ++index) slices[index] = slices[2 * index];
  slices.resize(left);
}

}  // namespace roundel::adasum
