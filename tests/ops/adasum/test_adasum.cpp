// Tests Adasum against its formula, on the host and on simulated GPUs.
#include <doctest/doctest.h>

#include <numeric>
#include <random>

#include "tests/ops/conformance/conformance.hpp"
#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

using Vector = std::vector<float>;

Vector vector_of(std::size_t rank, std::size_t size) {
  std::mt19937 random(static_cast<unsigned>(rank));
  Vector values(size);
  for (float& value : values) value = static_cast<float>(random() % 17) - 5;
  return values;
}

/// The expected result: the formula, applied to whole vectors.
Vector adasum_of(std::span<const Vector> vectors) {
  if (vectors.size() == 1) return vectors[0];
  const std::size_t left = std::bit_floor(vectors.size() - 1);
  Vector a = adasum_of(vectors.first(left));
  const Vector b = adasum_of(vectors.subspan(left));
  const auto dot = [](const Vector& x, const Vector& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
  };
  const auto weight = [&](const Vector& x) {
    return dot(x, x) == 0 ? 1 : 1 - dot(a, b) / (2 * dot(x, x));
  };
  const double of_a = weight(a);
  const double of_b = weight(b);
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = static_cast<float>(of_a * a[i] + of_b * b[i]);
  return a;
}

void check_close(const Vector& actual, const Vector& expected) {
  REQUIRE(actual.size() == expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    REQUIRE(actual[i] == doctest::Approx(expected[i]).epsilon(1e-5));
  }
}

}  // namespace

TEST_CASE("Adasum combines each tensor by itself, up a tree of any size, on every path") {
  for (const std::vector<int>& hosts :
       {std::vector{0}, {0, 0}, {0, 1, 2}, {0, 0, 2, 2, 2}, {0, 0, 0, 0, 0, 0}}) {
    run_ranks(hosts, tiny_chunks(), [&](Runtime& runtime) {
      std::vector<Vector> own;
      Request grouped;
      for (const std::size_t size : {0U, 1U, 4U, 333U}) {
        own.push_back(vector_of(static_cast<std::size_t>(runtime.placement().rank), size));
        grouped.operands.push_back(sum_of(own.back()).operands[0]);
      }
      grouped.kind = Kind::kAllreduce;
      grouped.op = ReduceOp::kAdasum;
      runtime.submit(grouped, Then::kWait).wait();
      for (const Vector& result : own) {
        std::vector<Vector> all(hosts.size());
        for (std::size_t rank = 0; rank < all.size(); ++rank) {
          all[rank] = vector_of(rank, result.size());
        }
        check_close(result, adasum_of(all));
      }
    });
  }
}

TEST_CASE("on GPUs, Adasum averages within each host first, while NCCL runs another allreduce") {
  constexpr std::size_t kSize = 200;
  std::vector<Vector> by_host{vector_of(0, kSize), vector_of(2, kSize)};
  const Vector second = vector_of(1, kSize);
  for (std::size_t i = 0; i < kSize; ++i) by_host[0][i] = (by_host[0][i] + second[i]) / 2;
  GpuWorld{.hosts = {0, 0, 2}, .environment = tiny_chunks()}.run([&](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector values(program, vector_of(static_cast<std::size_t>(me.rank), kSize));
    const GpuVector ones(program, {1});
    Request request = values.sum("adasum");
    request.op = ReduceOp::kAdasum;
    const Work adasum = me.runtime.submit(request, Then::kWait);
    program.wait(me.runtime.submit(ones.sum(), Then::kWait));
    program.wait(adasum);
    check_close(values.read(), adasum_of(by_host));
    CHECK(ones.read()[0] == 3);
    CHECK(me.runtime.uses_nccl());
  });
}

}  // namespace roundel::test
