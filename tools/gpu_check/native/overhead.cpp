// Times Roundel's allreduce against a bare ncclAllReduce, on the same buffer and from the same
// stream. It is a doctest case only so as to share a program with the checks; it asserts nothing of
// speed.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "runtime/startup/world.hpp"
#include "tests/support/gpu_program.hpp"
#include "tools/gpu_check/native/timing.hpp"

namespace roundel::test {
namespace {

using gpu::nccl::Result;

void require_success(Result result) {
  if (result == Result::kSuccess) return;
  const gpu::nccl::Table& nccl = gpu::load_api().nccl().table;
  FAIL(fmt::format("NCCL says: {}. {}", nccl.get_error_string(result),
                   nccl.get_last_error(nullptr)));
}

gpu::nccl::Comm open_bare_communicator(Runtime& runtime, const gpu::nccl::Table& nccl) {
  const Placement& placement = runtime.placement();
  gpu::nccl::UniqueId id{};
  if (placement.rank == 0) id = gpu::make_unique_id(nccl);
  Request share;
  share.kind = Kind::kBroadcast;
  share.operands.push_back({{id.bytes.data(), DType::kUInt8, {sizeof id}, {1}}, {}, {}});
  runtime.submit(share, Then::kWait).wait();

  gpu::nccl::Comm comm = nullptr;
  gpu::nccl::Config config;
  config.blocking = 1;
  require_success(nccl.comm_init_rank_config(&comm, placement.size, id, placement.rank, &config));
  return comm;
}

void close_bare_communicator(const gpu::nccl::Table& nccl, gpu::nccl::Comm comm) {
  CHECK(nccl.comm_finalize(comm) == Result::kSuccess);
  CHECK(nccl.comm_destroy(comm) == Result::kSuccess);
}

/// Returns a function that calls ncclAllReduce and does nothing else.
auto bare_sum(gpu::nccl::Comm comm, const GpuVector& input, const GpuVector& output,
              const GpuProgram& program) {
  return [all_reduce = gpu::load_api().nccl().table.all_reduce, from = input.operand().input,
          to = output.operand().input.data, comm, stream = program.stream().handle()] {
    require_success(all_reduce(from.data, to, from.shape[0], gpu::nccl::Type::kFloat32,
                               gpu::nccl::Op::kSum, comm, stream));
  };
}

/// The mean time of a call in microseconds, with one entry for each repeat.
struct Times {
  std::vector<double> on_host;  // until the call has returned
  std::vector<double> in_all;   // until the device is done
};

/// The times of a bare ncclAllReduce, and of our Sum and Average.
struct Comparison {
  Times bare;
  Times sum;
  Times average;
};

/// Times the three kinds of allreduce in turn, so that no two have work on the device at once.
Comparison measure(Runtime& runtime, const GpuProgram& program, gpu::nccl::Comm bare,
                   std::size_t count, int calls) {
  const auto size = static_cast<float>(runtime.placement().size);
  // Never zero, so that a sum which writes nothing is noticed even with one rank.
  const auto own = static_cast<float>(runtime.placement().rank + 1);
  const GpuVector input(program, std::vector(count, own));
  const GpuVector output(program, std::vector(count, 0.0F));
  const auto time = [&](Times& times, float expected, const std::function<void()>& call) {
    program.synchronize();
    runtime.submit({}, Then::kWait).wait();
    const auto so_far = [calls, start = Clock::now()] {
      return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / calls;
    };
    for (int done = 0; done < calls; ++done) call();
    times.on_host.push_back(so_far());
    program.synchronize();
    times.in_all.push_back(so_far());
    const std::vector<float> results = output.read();
    CHECK(std::all_of(results.begin(), results.end(),
                      [expected](float result) { return result == doctest::Approx(expected); }));
  };

  Request sum = input.sum();
  sum.operands[0].output = output.operand().input;
  Request average = output.sum();
  average.op = ReduceOp::kAverage;
  const float mean = (size + 1) / 2;
  Comparison all;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    program.stream().clear(output.bytes().run_at(0));
    time(all.bare, size * mean, bare_sum(bare, input, output, program));
    program.stream().clear(output.bytes().run_at(0));
    time(all.sum, size * mean, [&] { program.wait(runtime.submit(sum, Then::kWait)); });
    program.stream().copy(input.bytes(), output.bytes());  // the average is in place
    time(all.average, mean, [&] { program.wait(runtime.submit(average, Then::kWait)); });
  }
  return all;
}

/// The host's time, in microseconds, to start a bucket of a typical size and to wait for it.
double time_bucket(Runtime& runtime, const GpuProgram& program) {
  constexpr int kCalls = 20;  // so few that no queue fills
  const std::vector<float> ones(is_rehearsal() ? 10 : 1 << 17, 1);
  std::vector<GpuVector> gradients;
  Request request;
  request.kind = Kind::kAllreduce;
  request.name = "bucket";
  request.op = ReduceOp::kAverage;
  while (gradients.size() < 32)
    request.operands.push_back(gradients.emplace_back(program, ones).operand());
  PreparedOperation bucket = runtime.prepare(std::move(request));
  std::vector<double> samples;
  for (int repeat = 0; repeat < (is_rehearsal() ? 1 : kRepeats); ++repeat) {
    program.synchronize();
    runtime.submit({}, Then::kWait).wait();
    const Clock::time_point start = Clock::now();
    for (int call = 0; call < kCalls; ++call) program.wait(runtime.start(bucket, Then::kCompute));
    samples.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count() /
                      kCalls);
  }
  CHECK(gradients.back().read().back() == doctest::Approx(1));
  return median(samples);
}

}  // namespace

// Checks that NCCL works among these ranks at all, without Roundel's GPU code.
TEST_CASE("bare NCCL") {
  const auto runtime = std::make_shared<Runtime>(World::get().connect(), current_environment());
  const GpuProgram program(*runtime, gpu::load_api());
  const gpu::nccl::Table& nccl = gpu::load_api().nccl().table;
  const gpu::nccl::Comm bare = open_bare_communicator(*runtime, nccl);
  const GpuVector ones(program, {1});
  bare_sum(bare, ones, ones, program)();
  CHECK(ones.read()[0] == static_cast<float>(runtime->placement().size));
  close_bare_communicator(nccl, bare);
  runtime->shutdown();
}

TEST_CASE("overhead") {
  const Environment environment = current_environment();
  const auto runtime = std::make_shared<Runtime>(World::get().connect(), environment);
  const GpuProgram program(*runtime, gpu::load_api());
  const gpu::nccl::Table& nccl = gpu::load_api().nccl().table;
  const gpu::nccl::Comm bare = open_bare_communicator(*runtime, nccl);
  const int size = runtime->placement().size;
  const auto report = [&](std::string_view what, std::vector<double> Times::*which,
                          std::size_t bytes, int calls) {
    const Comparison all =
        measure(*runtime, program, bare, bytes / sizeof(float), is_rehearsal() ? 2 : calls);
    if (runtime->placement().rank != 0) return;
    const double theirs = median(all.bare.*which);
    print_timing(fmt::format(
        "{} bytes, {}: ncclAllReduce {:.1f} us, our Sum {:.3f}x, our Average {:.3f}x", bytes, what,
        theirs, median(all.sum.*which) / theirs, median(all.average.*which) / theirs));
  };

  // So few calls that no queue fills, which would make the host wait for the device.
  report(size > 1 ? "on the host" : "on the host, where NCCL only starts a copy", &Times::on_host,
         sizeof(float), 30);
  const double for_bucket = time_bucket(*runtime, program);
  if (runtime->placement().rank == 0) {
    print_timing(fmt::format("a bucket of 32 tensors, on the host: {:.1f} us", for_bucket));
  }
  // NCCL only copies for one rank, and ranks that share a GPU take turns on it.
  if (size > 1 && size <= gpu::count_devices(gpu::load_api()) && !is_rehearsal()) {
    for (const std::size_t bytes : {std::size_t{4}, std::size_t{1} << 20, std::size_t{64} << 20}) {
      report("until the device is done", &Times::in_all, bytes, 200);
    }
  }
  runtime->shutdown();
  close_bare_communicator(nccl, bare);
}

}  // namespace roundel::test
