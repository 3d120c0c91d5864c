// Ranks as threads, each with simulated GPUs.
#pragma once

#include "tests/support/gpu_program.hpp"
#include "tests/support/simulated_gpu/simulated_nccl.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {

/// A new folder, removed with this.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

struct GpuRank {
  int rank;
  Runtime& runtime;
  SimulatedGpu& gpu;
};

struct GpuWorld {
  std::vector<int> hosts{0, 0};
  Environment environment{};
  /// Changes a rank's simulation before it starts.
  std::function<void(int rank, Simulation&)> configure{};
  /// Whether the test breaks something on purpose, after which anything may be left behind.
  bool fails = false;

  /// Runs `body` on every rank and shuts down. Then no rule may have been broken, no rank may have
  /// touched a second GPU, and all must have been given back.
  void run(const std::function<void(GpuRank)>& body) const;
};

/// What `action` writes to standard error.
std::string log_of(const std::function<void()>& action);

}  // namespace roundel::test
