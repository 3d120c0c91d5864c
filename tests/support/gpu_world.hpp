// Ranks as threads, each with simulated GPUs.
#pragma once

#include "tests/support/gpu_program.hpp"
#include "tests/support/simulated_gpu/simulated_nccl.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {

/// A temporary folder, which the destructor removes.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

/// What the body of a test gets on each rank.
struct GpuRank {
  int rank;
  Runtime& runtime;
  SimulatedGpu& gpu;
  const Transport& transport;
};

/// A job whose ranks are threads with simulated GPUs. `hosts` has each rank's host.
struct GpuWorld {
  std::vector<int> hosts{0, 0};
  Environment environment{};
  /// Changes a rank's simulation before it starts.
  std::function<void(int rank, Simulation&)> configure{};
  /// Whether the test breaks something on purpose, after which anything may be left behind.
  bool fails = false;

  /// Runs `body` on every rank and shuts down. Then checks that no rank touched a second GPU and,
  /// unless `fails`, that none broke a rule of CUDA or NCCL or leaked a resource.
  void run(const std::function<void(GpuRank)>& body) const;
};

/// What `action` writes to standard error.
std::string log_of(const std::function<void()>& action);

}  // namespace roundel::test
