// Roundel's allreduce against a bare ncclAllReduce, on the same buffer and from the same stream.
// It is a doctest case only so as to share a program with the checks; it asserts nothing of speed.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "ops/mpi/mpi_transport.hpp"
#include "tests/support/gpu_program.hpp"

namespace roundel::test {
namespace {

using gpu::nccl::Result;

constexpr int kRepeats = 7;

gpu::nccl::Comm open_bare_communicator(Runtime& runtime, const gpu::nccl::Table& nccl) {
  const Placement& place = runtime.placement();
  gpu::nccl::UniqueId id{};
  if (place.rank == 0) id = gpu::make_unique_id(nccl);
  Request share;
  share.kind = Kind::kBroadcast;
  share.operands.push_back({{id.bytes.data(), DType::kUInt8, {sizeof id}, {1}}, {}, {}});
  runtime.submit(share, Then::kWait).wait();

  gpu::nccl::Comm comm = nullptr;
  gpu::nccl::Config config;
  config.blocking = 1;
  REQUIRE(nccl.comm_init_rank_config(&comm, place.size, id, place.rank, &config) ==
          Result::kSuccess);
  return comm;
}

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

/// Seconds for each call, until the device is done.
struct Times {
  double bare;
  double sum;
  double average;
};

/// The contenders take turns, and never have work on the device at once.
Times measure(Runtime& runtime, const GpuProgram& program, gpu::nccl::Comm bare, std::size_t count,
              int calls) {
  const auto size = static_cast<float>(runtime.placement().size);
  const GpuVector input(program, std::vector(count, static_cast<float>(runtime.placement().rank)));
  const GpuVector output(program, std::vector(count, 0.0F));
  const auto time_of = [&](float expected, const std::function<void()>& call) {
    program.stream().copy(input.bytes(), output.bytes());
    program.synchronize();
    runtime.submit({}, Then::kWait).wait();
    const Clock::time_point start = Clock::now();
    for (int done = 0; done < calls; ++done) call();
    program.synchronize();
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    const std::vector<float> results = output.read();
    CHECK(std::all_of(results.begin(), results.end(),
                      [expected](float result) { return result == doctest::Approx(expected); }));
    return elapsed.count() / calls;
  };

  Request sum = input.sum();
  sum.operands[0].output = output.operand().input;
  Request average = output.sum();
  average.op = ReduceOp::kAverage;
  const auto call_bare = [&, from = input.operand().input.data, to = output.operand().input.data] {
    gpu::load_api().nccl().table.all_reduce(from, to, count, gpu::nccl::Type::kFloat32,
                                            gpu::nccl::Op::kSum, bare, program.stream().handle());
  };
  const float mean = (size - 1) / 2;
  std::array<std::vector<double>, 3> samples;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    samples[0].push_back(time_of(size * mean, call_bare));
    samples[1].push_back(
        time_of(size * mean, [&] { program.wait(runtime.submit(sum, Then::kWait)); }));
    samples[2].push_back(
        time_of(mean, [&] { program.wait(runtime.submit(average, Then::kWait)); }));
  }
  return {median(samples[0]), median(samples[1]), median(samples[2])};
}

}  // namespace

TEST_CASE("overhead") {
  const Environment environment = current_environment();
  const bool is_rehearsal = environment.contains("GPU_CHECK_REHEARSAL");
  const auto runtime = std::make_shared<Runtime>(mpi::connect(), environment);
  const GpuProgram program(*runtime, gpu::load_api());
  const gpu::nccl::Library& nccl = gpu::load_api().nccl();
  REQUIRE(nccl.problem == "");
  const gpu::nccl::Comm bare = open_bare_communicator(*runtime, nccl.table);
  const bool reports = runtime->placement().rank == 0;
  if (reports) {
    fmt::print("result: {} with NCCL {}\n", program.stream().device().info().name,
               gpu::nccl::version_text(nccl.version));
  }

  for (const std::size_t bytes : {std::size_t{4}, std::size_t{1} << 20, std::size_t{64} << 20}) {
    const Times times =
        measure(*runtime, program, bare, bytes / sizeof(float), is_rehearsal ? 2 : 200);
    if (is_rehearsal) break;
    if (!reports) continue;
    fmt::print(
        "result: {} bytes: ncclAllReduce {:.1f} us, our Sum {:+.1f}%, our Average {:+.1f}%\n",
        bytes, times.bare * 1e6, (times.sum / times.bare - 1) * 100,
        (times.average / times.bare - 1) * 100);
  }
  runtime->shutdown();
  CHECK(nccl.table.comm_finalize(bare) == Result::kSuccess);
  CHECK(nccl.table.comm_destroy(bare) == Result::kSuccess);
}

}  // namespace roundel::test
