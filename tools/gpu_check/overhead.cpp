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

/// Seconds for each call, until the device is done. The two communicators never work at once.
double time_of(Runtime& runtime, const GpuProgram& program, int calls,
               const std::function<void()>& call) {
  runtime.submit({}, Then::kWait).wait();
  const Clock::time_point start = Clock::now();
  for (int done = 0; done < calls; ++done) call();
  program.synchronize();
  return std::chrono::duration<double>(Clock::now() - start).count() / calls;
}

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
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

  for (const std::size_t bytes : {std::size_t{4}, std::size_t{1} << 20, std::size_t{64} << 20}) {
    if (is_rehearsal && bytes > 4) break;
    const std::size_t count = bytes / sizeof(float);
    const GpuVector input(program, std::vector(count, 1.0F));
    const GpuVector output(program, std::vector(count, 0.0F));
    Request request = input.sum();
    request.operands[0].output = output.operand().input;
    const auto ours = [&] { program.wait(runtime->submit(request, Then::kWait)); };
    const auto theirs = [&] {
      nccl.table.all_reduce(input.operand().input.data, request.operands[0].output->data, count,
                            gpu::nccl::Type::kFloat32, gpu::nccl::Op::kSum, bare, nullptr);
    };
    const auto checked_time_of = [&](const std::function<void()>& call) {
      program.stream().copy(input.bytes(), output.bytes());
      program.synchronize();
      const double seconds = time_of(*runtime, program, is_rehearsal ? 2 : 200, call);
      CHECK(output.read() == std::vector(count, static_cast<float>(runtime->placement().size)));
      return seconds;
    };

    std::vector<double> our_times;
    std::vector<double> their_times;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      our_times.push_back(checked_time_of(ours));
      their_times.push_back(checked_time_of(theirs));
    }
    if (runtime->placement().rank != 0 || is_rehearsal) continue;
    const double roundel = median(our_times);
    const double alone = median(their_times);
    fmt::print("{:>9} bytes: Roundel {:.1f} us, ncclAllReduce {:.1f} us, overhead {:+.1f}%\n",
               bytes, roundel * 1e6, alone * 1e6, (roundel / alone - 1) * 100);
  }
  runtime->shutdown();
  CHECK(nccl.table.comm_finalize(bare) == Result::kSuccess);
  CHECK(nccl.table.comm_destroy(bare) == Result::kSuccess);
}

}  // namespace roundel::test
