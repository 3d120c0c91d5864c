// Tests the GPU kernels' own code, by running it on the host.
#include <doctest/doctest.h>
#include <sys/mman.h>

#include <Eigen/Core>
#include <numeric>
#include <span>

#include "ops/nccl/kernels/strided.hpp"
#include "tests/ops/nccl/kernel_arithmetic.hpp"
#include "tests/support/simulated_gpu/run_kernel.hpp"

namespace roundel::test {
namespace {

using gpu::ConvertBatch;
using gpu::KernelSizes;
using gpu::same_bits;

constexpr std::uint32_t kTileElements = gpu::Copy<std::uint32_t>::kTile;

void convert_on_host(const gpu::Conversion& how, std::span<const std::byte> from,
                     std::span<std::byte> to, std::size_t count) {
  ConvertBatch batch{how};
  batch.add(from.data(), to.data(), static_cast<std::uint32_t>(count),
            KernelSizes::of(batch.conversion).tile);
  test::run_kernel(batch);
}

template <typename Ours, typename Eigens>
void check_half_type() {
  int wrong = 0;
  const auto compare = [&wrong](float ours, float eigens) {
    const bool same = same_bits<std::uint32_t>(ours) == same_bits<std::uint32_t>(eigens);
    wrong += same || (std::isnan(ours) && std::isnan(eigens)) ? 0 : 1;
  };
  for (std::uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const auto half = static_cast<std::uint16_t>(bits);
    compare(gpu::widen(Ours{half}), static_cast<float>(Eigen::numext::bit_cast<Eigens>(half)));
  }
  // Every point at which either type rounds is a multiple of 2^12, so these are all the ties and
  // their neighbours.
  for (std::uint32_t multiple = 0; multiple < 1U << 20; ++multiple) {
    for (const std::uint32_t bits : {(multiple << 12) - 1, multiple << 12, (multiple << 12) + 1}) {
      const auto value = same_bits<float>(bits);
      compare(gpu::widen(gpu::narrow<Ours>(value)), static_cast<float>(Eigens(value)));
    }
  }
  CHECK(wrong == 0);
}

}  // namespace

TEST_CASE("the kernels convert half types as Eigen does") {
  check_half_type<gpu::Float16, Eigen::half>();
  check_half_type<gpu::BFloat16, Eigen::bfloat16>();
}

TEST_CASE("pack, NCCL and unpack do the documented arithmetic on any bits") {
  check_kernel_arithmetic(convert_on_host);
}

TEST_CASE("the kernels give the same results at addresses that are not multiples of 16") {
  check_kernel_arithmetic([](const gpu::Conversion& how, std::span<const std::byte> from,
                             std::span<std::byte> to, std::size_t count) {
    const std::size_t element = gpu::KernelSizes::of(how).from;
    Bytes shifted(element + from.size());
    std::ranges::copy(from, &shifted[element]);
    convert_on_host(how, std::span(shifted).subspan(element), to, count);
  });
}

TEST_CASE("NCCL's average of the largest floats is finite, and that of infinities is not") {
  using Limits = std::numeric_limits<float>;
  const std::array values{Limits::max(), Limits::lowest(), Limits::infinity(), -Limits::infinity()};
  const auto bytes = std::as_bytes(std::span(values));
  for (int ranks = 2; ranks <= 64; ++ranks) {
    const Bytes result = reduce_on_the_wire(
        convert_on_host, Reduction::of(DType::kFloat32, ReduceOp::kAverage, 1, 1, ranks),
        std::vector(static_cast<std::size_t>(ranks), Bytes(bytes.begin(), bytes.end())));
    std::array<float, 4> averages{};
    std::memcpy(averages.data(), result.data(), result.size());
    CAPTURE(ranks);
    CHECK(std::abs(averages[0] / values[0] - 1) <= 2 * Limits::epsilon());
    CHECK(averages == std::array{averages[0], -averages[0], values[2], values[3]});
  }
}

TEST_CASE("a full batch moves every element of every run, and nothing between them") {
  std::mt19937 random(5);
  const std::array<std::uint32_t, 8> lengths{
      1, 2, 255, 257, kTileElements - 1, kTileElements, kTileElements + 1, 3 * kTileElements + 7};
  std::vector<std::uint32_t> from(std::size_t{ConvertBatch::kMostRuns} * (lengths.back() + 1));
  std::iota(from.begin(), from.end(), 1);
  for (const std::uint32_t runs : {1U, 2U, 3U, ConvertBatch::kMostRuns}) {
    std::vector<std::uint32_t> to(from.size());
    std::vector<std::uint32_t> expected(from.size());
    ConvertBatch batch{{.word_size = sizeof(std::uint32_t)}};
    for (std::uint32_t at = 0; batch.size < runs;) {
      const std::uint32_t length = lengths.at(random() % lengths.size());
      batch.add(&from[at], &to[at], length, KernelSizes::of(batch.conversion).tile);
      std::copy_n(&from[at], length, &expected[at]);
      at += length + 1;
    }
    run_kernel(batch);
    CHECK(to == expected);
  }
}

TEST_CASE("the last block of the longest run lies beyond 32 bits of bytes") {
  constexpr std::size_t kCount = ConvertBatch::kLongestRun;
  // Only the pages that are touched exist.
  void* memory = mmap(nullptr, kCount * sizeof(double), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  const std::span values(static_cast<double*>(memory), kCount);
  values.back() = values[kCount - kTileElements - 1] = 3;
  ConvertBatch batch{
      gpu::Wire::of({DType::kFloat64, DType::kFloat64, {}, 1, 1, 0.5}, 2, false).unpack};
  batch.add(memory, memory, kCount, KernelSizes::of(batch.conversion).tile);
  batch.run<gpu::Unpack<double, double>>(batch.blocks() - 1, gpu::kBlockThreads - 1);
  CHECK(values.back() == 1.5);
  CHECK(values[kCount - kTileElements - 1] == 3);
  munmap(memory, values.size_bytes());
}

TEST_CASE("a strided copy permutes, reverses and repeats") {
  std::vector<std::uint16_t> from(std::size_t{7} * 300);
  std::iota(from.begin(), from.end(), 0);
  std::vector<std::uint16_t> to(3 * from.size());
  gpu::StridedCopy copy{.from = &from[299], .to = to.data(), .word_size = sizeof(std::uint16_t)};
  copy.add({7, 300, 1});
  copy.add({1, 99, 99});
  copy.add({300, -1, 7});
  copy.add({3, 0, 2100});
  SUBCASE("with a thread for each word") {}
  SUBCASE("with fewer") { copy.threads = gpu::kBlockThreads; }
  run_kernel(copy);

  std::vector<std::uint16_t> expected;
  for (int repeat = 0; repeat < 3; ++repeat) {
    for (int column = 299; column >= 0; --column) {
      for (int row = 0; row < 7; ++row)
        expected.push_back(static_cast<std::uint16_t>(300 * row + column));
    }
  }
  CHECK(to == expected);
}

}  // namespace roundel::test
