// Bad input and failures with GPU tensors, on simulated GPUs.
#include <doctest/doctest.h>

#include "tests/runtime/gpu/abort_check.hpp"
#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

using doctest::Contains;
using Floats = std::vector<float>;

template <typename Error>
doctest::String error_of(GpuRank me, const Request& request) {
  return message_of<Error>([&] { me.runtime.submit(request, Then::kWait).wait(); }).c_str();
}

/// A request that claims host memory to be on a GPU. It is for cases that fail before any access.
Request sum_on(int ordinal, Floats& values) {
  Request request = sum_of(values, "loss");
  request.operands[0].device = ordinal;
  return request;
}

void check_still_usable(GpuRank me, const GpuProgram& program) {
  const GpuVector ones(program, {1});
  program.wait(me.runtime.submit(ones.sum(), Then::kWait));
  CHECK(ones.read() == Floats{2});
}

}  // namespace

TEST_CASE("a tensor on another GPU is refused, before the first collective and after") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    Floats values{1};
    const std::string expected =
        "allreduce 'loss': the tensor is on cuda:3, but this rank's GPU is cuda:" +
        std::to_string(me.rank) + ". Move it with .to(hvd.device())";
    for (int time = 0; time < 2; ++time) {
      CHECK(error_of<UsageError>(me, sum_on(3, values)) == Contains(expected.c_str()));
      check_still_usable(me, program);
    }
  });
}

TEST_CASE("a misaligned GPU tensor is refused") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector values(program, {1, 2});
    Request request = values.sum();
    request.operands[0].input.data = static_cast<std::byte*>(request.operands[0].input.data) + 2;
    CHECK(error_of<UsageError>(me, request) == Contains("not a multiple of 4, as float32 needs"));
    check_still_usable(me, program);
  });
}

TEST_CASE("the CPU on one rank and a GPU on another fails on both, cached or not") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector on_gpu(program, {1});
    Floats on_cpu{1};
    for (int time = 0; time < 2; ++time) {
      CHECK(
          error_of<CollectiveError>(me, me.rank == 0 ? sum_of(on_cpu, "x") : on_gpu.sum("x")) ==
          "allreduce 'x' failed: ranks disagree on where the tensor is: rank 0 sent float32[1] on "
          "the CPU; rank 1 sent float32[1] on a GPU. Move it with .to(hvd.device()) on every rank");
      program.wait(me.runtime.submit(on_gpu.sum("x"), Then::kWait));
    }
    CHECK(on_cpu == Floats{1});
    CHECK(on_gpu.read() == Floats{4});
  });
}

TEST_CASE("a driver that is too old or missing, and a GPU with no kernel, are named with the fix") {
  const std::map<std::string, std::function<void(int, Simulation&)>> causes{
      {"it supports CUDA 12.4, and Roundel was built with CUDA 13.0. Update the driver",
       [](int /*rank*/, Simulation& setup) { setup.driver = 12040; }},
      {"no NVIDIA driver is loaded", [](int /*rank*/, Simulation& setup) { setup.driver = 0; }},
      {"(architecture 70); it was built for 80,90. Build it again with: pip install "
       "--force-reinstall --no-deps . --config-settings=setup-args=-Dgpu_architectures=70, with "
       "the nvcc of CUDA 12",
       [](int /*rank*/, Simulation& setup) { setup.architecture = 70; }}};
  for (const auto& cause : causes) {
    GpuWorld{.configure = cause.second}.run([&](GpuRank me) {
      Floats values{1};
      CHECK(error_of<CollectiveError>(me, sum_on(me.rank, values)) ==
            Contains(cause.first.c_str()));
      me.runtime.submit(sum_of(values), Then::kWait).wait();
      CHECK(values == Floats{2});
    });
  }
}

TEST_CASE("a fusion buffer that one rank has no room for fails on all, and can be tried again") {
  const auto configure = [](int /*rank*/, Simulation& setup) { setup.capacity = 3 << 19; };
  GpuWorld{{0, 0}, {{"ROUNDEL_GPU_BUFFER_SIZE", "1M"}}, configure}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    std::shared_ptr<std::byte> ballast = program.allocate(me.rank == 1 ? 1 << 20 : 1);
    const GpuVector values(program, {1});
    CHECK(error_of<CollectiveError>(me, values.sum("x")) ==
          Contains("allreduce 'x' failed: rank 1 found that cuda:1 has no room for the fusion "
                   "buffer of 1048576 bytes; set ROUNDEL_GPU_BUFFER_SIZE lower"));
    ballast.reset();
    CHECK(values.read() == Floats{1});
    check_still_usable(me, program);
  });
}

TEST_CASE("NCCL asked for by name is never replaced") {
  const Environment environment{{"ROUNDEL_GPU_PATH", "nccl"}, {"ROUNDEL_LOG_LEVEL", "fatal"}};
  const auto expect = [&](const char* text,
                          const std::function<void(int, Simulation&)>& configure) {
    GpuWorld{{0, 1}, environment, configure, true}.run([&](GpuRank me) {
      const GpuProgram program(me.runtime, me.gpu);
      CHECK(error_of<CollectiveError>(me, GpuVector(program, {1}).sum()) == Contains(text));
    });
  };
  expect("ROUNDEL_GPU_PATH is nccl, but ranks 0-1 have no NCCL",
         [](int /*rank*/, Simulation& setup) { setup.nccl_version = 0; });
  expect("NCCL says: invalid usage: Duplicate GPU detected",
         [](int /*rank*/, Simulation& setup) { setup.visible_gpus = {"one"}; });
}

TEST_CASE("an error of NCCL's after the launch frees the stream, and fails every later call") {
  const std::string expected =
      "on rank 1, with allreduce 'bucket' (of 'fc.weight') under way, NCCL says: remote process "
      "exited or there was a network error: connection closed";
  const std::string log = log_of([&] {
    GpuWorld{.fails = true}.run([&](GpuRank me) {
      const GpuProgram program(me.runtime, me.gpu);
      check_still_usable(me, program);
      const GpuVector values(program, {1});
      std::promise<void> gate = me.gpu.queue_of(nullptr)->hold();
      Request request = values.sum("bucket");
      request.operands[0].label = "fc.weight";
      const Work work = me.runtime.submit(request, Then::kWait);
      program.wait(work);
      // Rank 1 must not fail before rank 0 has launched.
      me.runtime.submit({}, Then::kWait).wait();
      if (me.rank == 1) me.gpu.network().cut_off();
      gate.set_value();
      program.synchronize();

      // Rank 0's NCCL has no error to report, and would wait for ever.
      const Contains cause(me.rank == 1 ? expected.c_str() : "rank 1 died or failed");
      CHECK_THROWS_WITH_AS(program.wait(work), cause, CollectiveError);
      CHECK(error_of<CollectiveError>(me, {}) == cause);
      CHECK(work.operation->stream_sync->is_in_use());
      CHECK(me.gpu.network().open_communicators() == 0);
      CHECK(me.gpu.violations().empty());
    });
  });
  CHECK_MESSAGE(log.find(expected) != std::string::npos, log);
}

TEST_CASE("an abort ends although several communicators have work that is stuck") {
  GpuWorld{{0, 1, 2}, {{"ROUNDEL_LOG_LEVEL", "fatal"}}, {}, true}.run([](GpuRank me) {
    const int pair = me.runtime.add_process_set({0, 1});
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector values(program, {1});
    std::promise<void> gate = me.gpu.queue_of(nullptr)->hold();
    program.wait(me.runtime.submit(values.sum(), Then::kWait));
    if (me.rank < 2) program.wait(me.runtime.submit(values.sum({}, pair), Then::kWait));
    me.runtime.submit({}, Then::kWait).wait();
    me.gpu.network().cut_off();
    gate.set_value();
    program.synchronize();
    CHECK(error_of<CollectiveError>(me, {}) == Contains("NCCL says: remote process exited"));
  });
}

TEST_CASE(
    "a result that one GPU has no room for fails on all, and the rest of its round succeeds") {
  const auto configure = [](int rank, Simulation& setup) {
    if (rank == 1) setup.capacity = 10'000;
  };
  GpuWorld{{0, 0}, {{"ROUNDEL_GPU_BUFFER_SIZE", "1K"}}, configure}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector rows(program, Floats(1000));
    const GpuVector ones(program, {1});
    Request request = rows.sum("rows");
    request.kind = Kind::kAllgather;
    for (int time = 0; time < 2; ++time) {
      const Work bystander = me.runtime.submit(ones.sum(), Then::kWait);
      CHECK(error_of<CollectiveError>(me, request) ==
            Contains("rank 1 found that cuda:1 has no room for 8000 bytes"));
      program.wait(bystander);
    }
    CHECK(ones.read() == Floats{4});
  });
}

TEST_CASE("a rank that fails in mid-launch releases the others") {
  for (const bool is_connected : {false, true}) {
    GpuWorld{{0, 0, 0}, {{"ROUNDEL_LOG_LEVEL", "fatal"}}, {}, true}.run([is_connected](GpuRank me) {
      check_abort(me.runtime, GpuProgram(me.runtime, me.gpu), is_connected);
    });
  }
}

}  // namespace roundel::test
