// Runs the conformance suite and the stress test of stream ordering on simulated GPUs.
#include <doctest/doctest.h>

#include <numeric>

#include "tests/ops/conformance/conformance.hpp"
#include "tests/runtime/gpu/stream_stress.hpp"
#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

Environment tiny_chunks_and(const std::string& name, const std::string& value) {
  Environment environment = tiny_chunks();
  environment[name] = value;
  return environment;
}

void conform_on_gpus(const GpuWorld& world, bool through_nccl) {
  std::vector<int> ranks(world.hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  world.run([&](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    check_conformance(me.runtime, {{0, ranks}}, 900 + ranks.size(), 30,
                      through_nccl ? std::vector<int>() : world.hosts, &program);
    if (ranks.size() > 1) check_large_averages(me.runtime, &program);
    CHECK(me.runtime.uses_nccl() == through_nccl);
  });
}

int misordered_sums(const std::string& path, Simulation::Omit omit) {
  std::atomic<int> wrong{0};
  GpuWorld{.hosts = {0, 0, 0},
           .environment = tiny_chunks_and("ROUNDEL_GPU_PATH", path),
           .configure = [omit](int /*rank*/, Simulation& setup) { setup.omit = omit; },
           .fails = omit != Simulation::Omit::kNothing}
      .run([&](GpuRank me) {
        wrong += count_misordered_sums(me.runtime, GpuProgram(me.runtime, me.gpu), 25, 2000, 8000);
      });
  return wrong;
}

}  // namespace

TEST_CASE("conformance: NCCL") {
  conform_on_gpus({.hosts = {0}, .environment = tiny_chunks_and("ROUNDEL_GPU_PATH", "nccl")}, true);
  conform_on_gpus({.hosts = {0, 0}, .environment = tiny_chunks()}, true);
  conform_on_gpus({.hosts = {0, 0, 0}}, true);
  conform_on_gpus({.hosts = {0, 1, 2}, .environment = tiny_chunks()}, true);
  conform_on_gpus({.hosts = {0, 0, 2, 2}, .environment = tiny_chunks()}, true);
}

TEST_CASE("conformance: NCCL adding half types as they are") {
  conform_on_gpus(
      {.hosts = {0, 0, 0, 0}, .environment = tiny_chunks_and("ROUNDEL_NCCL_HALF_SUMS", "1")}, true);
}

TEST_CASE("conformance: GPU tensors staged through the host") {
  conform_on_gpus({.hosts = {0}, .environment = tiny_chunks()}, false);
  conform_on_gpus({.hosts = {0, 0, 0}, .environment = tiny_chunks_and("ROUNDEL_GPU_PATH", "host")},
                  false);
  conform_on_gpus({.hosts = {0, 1}, .environment = {{"ROUNDEL_GPU_PATH", "host"}}}, false);
}

TEST_CASE("conformance: NCCL in overlapping process sets at once") {
  enum class Scenario : std::uint8_t { kNone, kNcclDoesNotBlock, kTwoRanksShareAGpu };
  for (const Scenario scenario :
       {Scenario::kNone, Scenario::kNcclDoesNotBlock, Scenario::kTwoRanksShareAGpu}) {
    const auto configure = [scenario](int rank, Simulation& setup) {
      if (scenario == Scenario::kNcclDoesNotBlock) setup.nccl_blocks = false;
      if (scenario == Scenario::kTwoRanksShareAGpu) setup.visible_gpus = {rank < 2 ? "a" : "b"};
    };
    GpuWorld{{0, 0, 0}, tiny_chunks_and("ROUNDEL_LOG_LEVEL", "error"), configure}.run(
        [](GpuRank me) {
          std::map<int, std::vector<int>> sets{{0, {0, 1, 2}}};
          for (const std::vector<int>& ranks : {std::vector{0, 1}, {1, 2}, {0, 2}}) {
            sets[me.runtime.add_process_set(ranks)] = ranks;
          }
          const GpuProgram program(me.runtime, me.gpu);
          check_conformance(me.runtime, sets, 7, 15, {}, &program);
          me.runtime.remove_process_set(2);
          sets.erase(2);
          check_conformance(me.runtime, sets, 8, 3, {}, &program);
        });
  }
}

TEST_CASE("conformance: the stream stress") {
  for (const std::string path : {"nccl", "host"}) {
    INFO(path);
    CHECK(misordered_sums(path, Simulation::Omit::kNothing) == 0);
  }
}

TEST_CASE("races on purpose: the stream stress fails without either wait") {
  for (const std::string path : {"nccl", "host"}) {
    INFO(path);
    CHECK(misordered_sums(path, Simulation::Omit::kWaitsOfOurStreams) > 0);
    CHECK(misordered_sums(path, Simulation::Omit::kWaitsOfTheProgramsStreams) > 0);
  }
}

}  // namespace roundel::test
