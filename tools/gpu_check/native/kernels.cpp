// Checks the results and the speed of our kernels on the device, with no MPI or NCCL.
#include <doctest/doctest.h>

#include <numeric>

#include "ops/nccl/packing.hpp"
#include "ops/net/socket_transport.hpp"
#include "tests/ops/nccl/kernel_arithmetic.hpp"
#include "tests/support/gpu_program.hpp"
#include "tools/gpu_check/native/timing.hpp"

namespace roundel::test {
namespace {

using DeviceMemory = std::shared_ptr<std::byte>;

/// A job of one rank, with a GPU.
struct LoneRank {
  /// Each array is an allocation of its own, so that compute-sanitizer sees any access past its
  /// end.
  [[nodiscard]] DeviceMemory allocate(std::size_t size) const {
    return program.stream().device().allocate_fusion_buffer(size);
  }
  [[nodiscard]] DeviceMemory upload(std::span<const std::byte> bytes) const {
    DeviceMemory memory = allocate(bytes.size());
    program.upload(bytes.data(), bytes.size(), memory.get());
    program.synchronize();
    return memory;
  }

  std::shared_ptr<Runtime> runtime =
      std::make_shared<Runtime>(net::make_socket_transport(), Environment());
  GpuProgram program{*runtime, gpu::load_api()};
};

/// The median time of the work that `enqueue` queues, measured with CUDA events.
double seconds_on_device(const GpuProgram& program, const std::function<void()>& enqueue) {
  const gpu::Stream& stream = program.stream();
  const gpu::Event start = gpu::Event::timed(stream.device());
  const gpu::Event end = gpu::Event::timed(stream.device());
  std::vector<double> samples;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    enqueue();  // keeps the device busy while the host launches the one that is timed
    stream.record(start);
    enqueue();
    stream.record(end);
    program.synchronize();
    samples.push_back(end.seconds_since(start));
  }
  return median(samples);
}

}  // namespace

TEST_CASE("kernels: arithmetic") {
  const LoneRank rank;
  check_kernel_arithmetic([&](const gpu::Conversion& how, std::span<const std::byte> from,
                              std::span<std::byte> to, std::size_t count) {
    const DeviceMemory input = rank.upload(from);
    const DeviceMemory output = rank.allocate(to.size());
    rank.program.stream().convert(how, {{input.get(), output.get(), count}});
    std::ranges::copy(rank.program.download(output.get(), to.size()), to.begin());
  });
}

TEST_CASE("kernels: more tensors than one launch takes, of lengths about a tile's") {
  const LoneRank rank;
  std::mt19937_64 random(5);
  std::vector<DeviceMemory> memory;
  ByteList tensors;
  Bytes concatenated;
  while (memory.size() <= gpu::ConvertBatch::kMostRuns) {
    const std::size_t count = random() % 3 * gpu::Copy<std::uint8_t>::kTile + 1 + random() % 3;
    const Bytes tensor = arbitrary_elements(DType::kUInt8, count, random);
    tensors.append(memory.emplace_back(rank.upload(tensor)).get(), count);
    concatenated.insert(concatenated.end(), tensor.begin(), tensor.end());
    concatenated.resize(gpu::padded(concatenated.size()));
  }
  const DeviceMemory buffer = rank.allocate(concatenated.size());
  rank.program.stream().clear({buffer.get(), concatenated.size()});
  gpu::pack(rank.program.stream(), {}, tensors, {0, concatenated.size(), buffer.get()});
  CHECK(rank.program.download(buffer.get(), concatenated.size()) == concatenated);
}

TEST_CASE("kernels: a transposed copy") {
  constexpr std::int64_t kRows = 7;
  constexpr std::int64_t kColumns = 300;
  const LoneRank rank;
  std::vector<float> values(kRows * kColumns);
  std::iota(values.begin(), values.end(), 0);
  std::vector<float> expected;
  for (std::int64_t column = 0; column < kColumns; ++column) {
    for (std::int64_t row = 0; row < kRows; ++row)
      expected.push_back(values[row * kColumns + column]);
  }
  const DeviceMemory from = rank.upload(std::as_bytes(std::span(values)));
  const DeviceMemory to = rank.allocate(values.size() * sizeof(float));
  rank.program.stream().copy(
      TensorView{from.get(), DType::kFloat32, {kColumns, kRows}, {1, kColumns}},
      TensorView{to.get(), DType::kFloat32, {kColumns, kRows}, {kRows, 1}});
  CHECK(std::ranges::equal(rank.program.download(to.get(), values.size() * sizeof(float)),
                           std::as_bytes(std::span(expected))));
}

// The tensors are those of an average among 8 ranks, and have an odd length. Together they are far
// larger than any GPU's cache, so that the memory's bandwidth is what is measured.
TEST_CASE("bandwidth") {
  constexpr std::size_t kTensors = 128;
  constexpr int kRanks = 8;
  const std::size_t slot = is_rehearsal() ? 1 << 6 : 1 << 20;
  const std::size_t count = kTensors * slot;
  const LoneRank rank;
  const gpu::Stream& stream = rank.program.stream();
  const std::size_t most = count * sizeof(float);
  const DeviceMemory buffer = rank.allocate(most);
  const DeviceMemory memory = rank.allocate(most);
  const double copy_rate =
      2.0 * static_cast<double>(most) / seconds_on_device(rank.program, [&] {
        stream.copy(ByteList(memory.get(), most), ByteList(buffer.get(), most));
      });
  const auto share_of_copy = [&](std::size_t bytes, const std::function<void()>& enqueue) {
    return static_cast<double>(bytes) / seconds_on_device(rank.program, enqueue) / copy_rate;
  };

  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    std::mt19937_64 random(7);
    const Bytes values = exact_elements(dtype, slot - 1, random);
    ByteList tensors;
    while (tensors.run_count() < kTensors) {
      std::byte* const tensor = memory.get() + tensors.run_count() * slot * size_of(dtype);
      rank.program.upload(values.data(), values.size(), tensor);
      tensors.append(tensor, values.size());
    }
    const gpu::Wire wire =
        gpu::Wire::of(Reduction::of(dtype, ReduceOp::kAverage, 1, 1, kRanks), kRanks, false);
    const gpu::Window all{0, count, buffer.get()};
    const std::size_t moved = tensors.size() + most;
    const double packing =
        share_of_copy(moved, [&] { gpu::pack(stream, wire.pack, tensors, all); });
    const double unpacking =
        share_of_copy(moved, [&] { gpu::unpack(stream, wire.unpack, tensors, all); });
    CHECK(same_elements(dtype,
                        rank.program.download(tensors.run(kTensors - 1).data(), values.size()),
                        expected_reduction(dtype, {ReduceOp::kSum, 1, 1.0 / kRanks}, {values})));
    std::string text =
        fmt::format("{}: pack {:.2f}x, unpack {:.2f}x", info(dtype).name, packing, unpacking);
    if (wire.widens_halves()) {
      const std::size_t part = count / kRanks;
      text += fmt::format(
          ", adding {} terms {:.2f}x", kRanks, share_of_copy((count + part) * 2, [&] {
            stream.convert(wire.add_halves(kRanks, part), {{memory.get(), buffer.get(), part}});
          }));
    }
    print_timing(fmt::format("{} a device copy's {:.0f} GB/s", text, copy_rate / 1e9));
  }
}

}  // namespace roundel::test
