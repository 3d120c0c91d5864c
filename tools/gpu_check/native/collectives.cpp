// The checks of collectives that tools/gpu-check runs as jobs, on real GPUs or simulated ones.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "runtime/startup/world.hpp"
#include "tests/ops/conformance/conformance.hpp"
#include "tests/runtime/gpu/abort_check.hpp"
#include "tests/runtime/gpu/stream_stress.hpp"
#include "tests/support/thread_world.hpp"
#include "tools/gpu_check/native/timing.hpp"

namespace roundel::test {
namespace {

/// Runs `body` twice: with the environment's settings, and then with tiny chunks as well.
void with_each_chunk_size(const std::function<void(Runtime&, const GpuProgram&)>& body) {
  for (Environment environment : {Environment{}, tiny_chunks()}) {
    environment.merge(current_environment());
    const auto runtime = std::make_shared<Runtime>(World::get().connect(), environment);
    body(*runtime, GpuProgram(*runtime, gpu::load_api()));
    CHECK(runtime->uses_nccl() == (value_of(environment, "ROUNDEL_GPU_PATH") == "nccl"));
    runtime->shutdown();
  }
}

std::vector<int> all_ranks(const Runtime& runtime) {
  std::vector<int> ranks(static_cast<std::size_t>(runtime.placement().size));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// Runs the conformance suite, and stops early at a deadline. Ranks that share a GPU are
/// time-sliced on it, and each NCCL call may then take milliseconds.
void conform_for_a_while(Runtime& runtime, const std::map<int, std::vector<int>>& sets,
                         const GpuProgram& program) {
  constexpr int kMostWaves = 30;
  constexpr int kWavesAtOnce = 3;
  // Each count of ranks and each chunk size draws other cases.
  const std::uint64_t seed =
      runtime.settings().gpu_buffer_size + std::uint64_t{100} * sets.at(0).size();
  Clock::time_point deadline;
  int waves = 0;
  for (std::vector<float> late{0}; waves < kMostWaves && late[0] == 0; waves += kWavesAtOnce) {
    check_conformance(runtime, sets, seed + waves, kWavesAtOnce, {}, &program);
    if (waves == 0) deadline = Clock::now() + std::chrono::seconds(10);  // NCCL has started
    late[0] = Clock::now() > deadline ? 1 : 0;
    runtime.submit(sum_of(late), Then::kWait).wait();
  }
  if (runtime.placement().rank == 0 && waves < kMostWaves) {
    fmt::print("result: there was time for {} of {} waves, with a fusion buffer of {} bytes\n",
               waves, kMostWaves, runtime.settings().gpu_buffer_size);
  }
}

void abort_in_mid_launch(bool is_connected) {
  const auto runtime = std::make_shared<Runtime>(World::get().connect(), current_environment());
  check_abort(*runtime, GpuProgram(*runtime, gpu::load_api()), is_connected);
  runtime->shutdown();
}

}  // namespace

// Not a test: it prints the GPUs and the versions of the driver and NCCL as JSON. tools/gpu-check
// uses that to choose rank counts, and for its summary.
TEST_CASE("describe") {
  nlohmann::json facts;
  try {
    gpu::Api& api = gpu::load_api();
    for (int ordinal = 0, count = gpu::count_devices(api); ordinal < count; ++ordinal) {
      facts["gpus"].push_back(gpu::Device(api, ordinal).info().name);
    }
    if (facts.empty())
      throw CollectiveError("no GPU is visible; see nvidia-smi and CUDA_VISIBLE_DEVICES");
    facts["driver"] = gpu::version_text(api.versions().driver);
    if (!api.nccl().problem.empty()) facts["nccl_problem"] = "there is " + api.nccl().problem;
    if (api.nccl().problem.empty()) facts["nccl"] = gpu::nccl::version_text(api.nccl().version);
  } catch (const CollectiveError& error) {
    facts["problem"] = error.what();
  }
  fmt::print("{}\n", facts.dump());
}

TEST_CASE("conformance") {
  with_each_chunk_size([](Runtime& runtime, const GpuProgram& program) {
    conform_for_a_while(runtime, {{0, all_ranks(runtime)}}, program);
  });
}

TEST_CASE("process sets") {
  with_each_chunk_size([](Runtime& runtime, const GpuProgram& program) {
    std::map<int, std::vector<int>> sets{{0, all_ranks(runtime)}};
    for (const std::vector<int>& pair : {std::vector{0, 1}, {1, 2}, {0, 2}}) {
      sets[runtime.add_process_set(pair)] = pair;
    }
    conform_for_a_while(runtime, sets, program);
  });
}

TEST_CASE("stream ordering") {
  with_each_chunk_size([](Runtime& runtime, const GpuProgram& program) {
    const std::size_t largest = std::min<std::size_t>(runtime.settings().gpu_buffer_size, 1 << 20);
    const std::size_t backlog = is_rehearsal() ? 1 : 1 << 26;
    CHECK(count_misordered_sums(runtime, program, 40, largest, backlog) == 0);
  });
}

TEST_CASE("abort") { abort_in_mid_launch(true); }

TEST_CASE("abort while connecting") { abort_in_mid_launch(false); }

}  // namespace roundel::test
