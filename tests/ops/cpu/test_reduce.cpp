// Tests the CPU's reduction and copy kernels, on each instruction set.
#include <doctest/doctest.h>
#include <hwy/targets.h>

#include <Eigen/Core>
#include <cstring>
#include <numeric>

#include "ops/cpu/prefetch.hpp"
#include "ops/cpu/reduce.hpp"
#include "tests/support/oracle.hpp"

namespace roundel::test {
namespace {

/// Runs `body` on each instruction set that both this CPU and the build have.
void on_each_target(const std::function<void()>& body) {
  const std::vector<std::string_view> targets = cpu::simd_targets();
  REQUIRE(!targets.empty());
  for (std::size_t index = 0; index < targets.size(); ++index) {
    cpu::use_simd_target(index);
    const std::string name(targets[index]);
    INFO("target ", name);
    REQUIRE(cpu::simd_target() == name);
    body();
  }
  cpu::use_simd_target(0);
}

/// Calls cpu::reduce() with every buffer misaligned by one byte, and the outputs between guard
/// bytes.
Bytes run_kernel(const Reduction& reduction, const std::vector<Bytes>& terms) {
  constexpr std::byte kGuard{0xA5};
  std::vector<Bytes> shifted = terms;
  std::vector<const std::byte*> sources;
  for (Bytes& term : shifted) {
    term.insert(term.begin(), kGuard);
    sources.push_back(term.data() + 1);
  }
  const std::size_t count = terms[0].size() / size_of(reduction.input);
  Bytes output(count * size_of(reduction.output) + 2, kGuard);
  Bytes mirror = output;
  cpu::reduce(reduction, sources, &output[1],
              {&mirror[1], count % 2 == 0 ? std::optional(0) : std::nullopt}, count);
  CHECK((output.front() == kGuard && output.back() == kGuard && output == mirror));
  return {output.begin() + 1, output.end() - 1};
}

template <typename T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

template <typename T>
void check_one(DType dtype, ReduceOp op, const std::vector<T>& values, T expected) {
  std::vector<Bytes> terms;
  terms.reserve(values.size());
  for (const T value : values) terms.push_back(bytes_of<T>({value}));
  const Reduction reduction = Reduction::of(dtype, op, 1, 1, static_cast<int>(values.size()));
  CHECK(run_kernel(reduction, terms) == bytes_of<T>({expected}));
}

template <typename Half>
void check_conversions(DType dtype) {
  std::vector<Half> halves;
  std::vector<float> wide;
  std::vector<float> probes;
  for (std::uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    halves.push_back(Eigen::numext::bit_cast<Half>(static_cast<std::uint16_t>(bits)));
    wide.push_back(static_cast<float>(halves.back()));
    if (bits == 0) continue;
    // Rounding goes wrong at the ties between neighbours, and one float to either side.
    const auto tie = static_cast<float>((double{wide[bits - 1]} + wide[bits]) / 2);
    probes.insert(probes.end(),
                  {wide[bits], tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
  }
  probes.insert(probes.end(), {65519.99F, 65520.0F, -65520.0F, 1e30F, 3.4e38F, 1e-40F});
  const std::vector<Half> rounded(probes.begin(), probes.end());
  on_each_target([&] {
    CHECK(same_elements(DType::kFloat32, run_kernel({dtype, DType::kFloat32}, {bytes_of(halves)}),
                        bytes_of(wide)));
    CHECK(same_elements(dtype, run_kernel({DType::kFloat32, dtype}, {bytes_of(probes)}),
                        bytes_of(rounded)));
  });
}

}  // namespace

TEST_CASE("every SIMD target matches the scalar reference, for every dtype and op") {
  on_each_target([] {
    std::mt19937_64 random(1);
    for (std::size_t index = 0; index < kDTypes.size(); ++index) {
      const auto dtype = static_cast<DType>(index);
      for (const ReduceOp op : {ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax,
                                ReduceOp::kProduct}) {
        if (dtype == DType::kBool && op == ReduceOp::kAverage) continue;
        if (info(dtype).category == Category::kComplex && op > ReduceOp::kSum) continue;
        for (int variant = 0; variant < 20; ++variant) {
          const bool scalable = dtype != DType::kBool;
          const Arithmetic how{op, scalable && variant % 2 == 1 ? 0.3 : 1.0,
                               scalable && variant % 4 >= 2 ? -1.7 : 1.0};
          const int ranks = 1 + variant / 4;
          const std::size_t count = random() % 1100 + (variant == 9 ? 16384 : 0);
          std::vector<Bytes> terms(static_cast<std::size_t>(ranks));
          for (Bytes& term : terms) term = arbitrary_elements(dtype, count, random);
          const Reduction reduction = Reduction::of(dtype, op, how.prescale, how.postscale, ranks);
          const Bytes expected = expected_reduction(dtype, how, terms);

          INFO(info(dtype).name, " ", name_of(op), " variant ", variant);
          CHECK(same_elements(dtype, run_kernel(reduction, terms), expected));
          const Bytes partial = run_kernel(reduction.first_stage(terms.size()), terms);
          CHECK(same_elements(dtype, run_kernel(reduction.last_stage(terms.size()), {partial}),
                              expected));
        }
      }
    }
  });
}

TEST_CASE("every SIMD target converts every half value, and rounds every tie, as Eigen does") {
  check_conversions<Eigen::half>(DType::kFloat16);
  check_conversions<Eigen::bfloat16>(DType::kBFloat16);
}

TEST_CASE("every SIMD target copies exactly the bytes that it is asked to") {
  std::mt19937_64 random(2);
  on_each_target([&] {
    const std::size_t size = 16384 + random() % 1000;
    const Bytes source = arbitrary_elements(DType::kUInt8, size, random);
    Bytes copied(size + 2);
    cpu::exchange_bytes(&copied[1], source.data(), nullptr, size);
    Bytes expected(size + 2);
    std::copy(source.begin(), source.end(), expected.begin() + 1);
    CHECK(copied == expected);

    const Bytes given = arbitrary_elements(DType::kUInt8, size, random);
    Bytes taken(size + 2);
    cpu::exchange_bytes(&copied[1], given.data(), &taken[1], size);
    CHECK(taken == expected);
    std::copy(given.begin(), given.end(), expected.begin() + 1);
    CHECK(copied == expected);
  });
}

TEST_CASE("the instruction sets that are used are those that Highway finds on this CPU") {
  const std::vector<std::string_view> ours = cpu::simd_targets();
  std::vector<std::string_view> found;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    found.emplace_back(hwy::TargetName(target));
  }
  for (const std::string_view target : {"AVX3", "AVX2", "SSE4"}) {
    CHECK(std::count(found.begin(), found.end(), target) ==
          std::count(ours.begin(), ours.end(), target));
  }
}

TEST_CASE("averages do not overflow their type, and integer ones are exact") {
  const Eigen::half large(40000.0F);
  check_one<Eigen::half>(DType::kFloat16, ReduceOp::kAverage, {large, large}, large);
  check_one<std::uint8_t>(DType::kUInt8, ReduceOp::kAverage, {200, 210}, 205);
  check_one<std::int32_t>(DType::kInt32, ReduceOp::kAverage, {-1, -2}, -1);
  check_one<std::int32_t>(DType::kInt32, ReduceOp::kAverage, std::vector(49, 1), 1);
  const std::int64_t odd = (std::int64_t{1} << 60) + 1;
  check_one<std::int64_t>(DType::kInt64, ReduceOp::kAverage, {odd, odd, odd}, odd);
}

TEST_CASE("the average of the largest or the tiniest floats is neither infinite nor zero") {
  const auto check = []<typename T>(DType dtype, T /*type*/) {
    using Limits = std::numeric_limits<T>;
    // Each vector has both kinds, so that the remedy for the one must not touch the other.
    std::vector<T> values;
    for (int repeat = 0; repeat < 11; ++repeat) {
      values.insert(values.end(), {Limits::max(), Limits::denorm_min(), Limits::lowest()});
    }
    for (std::size_t ranks = 2; ranks <= 64; ++ranks) {
      const Bytes bytes =
          run_kernel(Reduction::of(dtype, ReduceOp::kAverage, 1, 1, static_cast<int>(ranks)),
                     std::vector(ranks, bytes_of(values)));
      std::vector<T> averages(values.size());
      std::memcpy(averages.data(), bytes.data(), bytes.size());
      CAPTURE(ranks);
      CHECK(std::ranges::equal(averages, values, [](T average, T value) {
        return std::abs(average / value - 1) <= 2 * Limits::epsilon();
      }));
    }
  };
  on_each_target([&] {
    check(DType::kFloat32, float{});
    check(DType::kFloat64, double{});
  });
}

TEST_CASE("half types accumulate in float32") {
  // In bfloat16 itself, 256 + 1 is 256.
  const std::vector<Eigen::bfloat16> terms{Eigen::bfloat16(256.0F), Eigen::bfloat16(1.0F),
                                           Eigen::bfloat16(1.0F)};
  check_one(DType::kBFloat16, ReduceOp::kSum, terms, Eigen::bfloat16(258.0F));
}

}  // namespace roundel::test
