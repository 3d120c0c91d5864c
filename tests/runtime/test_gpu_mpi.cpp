// What tools/gpu-check runs under mpirun, on real GPUs or linked to the simulation.
#include <doctest/doctest.h>
#include <fmt/format.h>
#include <mpi.h>

#include "ops/mpi/mpi_transport.hpp"
#include "tests/runtime/abort_check.hpp"
#include "tests/runtime/conformance.hpp"
#include "tests/runtime/stream_stress.hpp"

namespace roundel::test {
namespace {

/// With the settings of the environment, and then with tiny chunks too.
void with_each_chunk_size(const std::function<void(Runtime&, const GpuProgram&)>& body) {
  for (Environment environment : {Environment{}, tiny_chunks()}) {
    environment.merge(current_environment());
    const auto runtime = std::make_shared<Runtime>(mpi::connect(), environment);
    body(*runtime, GpuProgram(*runtime, gpu::load_api()));
    runtime->shutdown();
  }
}

}  // namespace

// Not a test: it tells the script how many ranks to start.
TEST_CASE("count") {
  try {
    fmt::print("{}\n", gpu::count_devices(gpu::load_api()));
  } catch (const CollectiveError& error) {
    fmt::print("{}\n", error.what());
  }
}

TEST_CASE("conformance") {
  with_each_chunk_size([](Runtime& runtime, const GpuProgram& program) {
    const int size = runtime.placement().size;
    std::map<int, std::vector<int>> sets;
    for (int rank = 0; rank < size; ++rank) sets[0].push_back(rank);
    for (int rank = 0; size > 2 && rank < 3; ++rank) {
      const std::vector<int> pair{std::min(rank, (rank + 1) % 3), std::max(rank, (rank + 1) % 3)};
      sets[runtime.add_process_set(pair)] = pair;
    }
    check_conformance(runtime, sets, 11, 25, false, &program);
  });
}

TEST_CASE("stream ordering") {
  with_each_chunk_size([](Runtime& runtime, const GpuProgram& program) {
    const std::size_t largest = std::min<std::size_t>(runtime.settings().gpu_buffer_size, 1 << 20);
    const std::size_t backlog = current_environment().contains("GPU_CHECK_REHEARSAL") ? 1 : 1 << 26;
    CHECK(count_misordered_sums(runtime, program, 40, largest, backlog) == 0);
  });
}

TEST_CASE("abort") {
  const auto runtime = std::make_shared<Runtime>(mpi::connect(), current_environment());
  check_abort(*runtime, GpuProgram(*runtime, gpu::load_api()));
  runtime->shutdown();
  MPI_Finalize();  // which a failed rank leaves out, so that mpirun reports it
}

}  // namespace roundel::test
