// What a rank's process sets share on its GPU. Each part is made when it is first needed.
#pragma once

#include "ops/nccl/algorithms.hpp"
#include "ops/nccl/staging.hpp"
#include "runtime/gpu/launch_thread.hpp"
#include "runtime/submission/gpu_binding.hpp"

namespace roundel {

/// All of NCCL's work goes on one stream, in one order, and so can share one fusion buffer.
/// The buffer's bytes belong to that stream; the rest is immutable.
struct NcclResources {
  gpu::Stream stream;
  std::shared_ptr<std::byte> buffer;
  std::size_t buffer_size;
};

/// `binding` and the atomics are for any thread. The rest is guarded by the engine's progress lock.
struct Gpu {
  Gpu(ApiLoader load_api, int local_rank) : binding(std::move(load_api), local_rank) {}

  /// Needs every lane to have closed.
  void stop() {
    if (launches && !launches->stop()) std::ignore = launches.release();
    launches.reset();
    algorithms.reset();
    nccl_resources.reset();
    staging.reset();
    uses_nccl = false;
  }

  GpuBinding binding;
  std::atomic<bool> uses_nccl{false};
  /// Whether a rerun must give the same bits. It applies to communicators that are yet to be made.
  std::atomic<bool> is_deterministic{false};

  /// Tells the engine that a step may be possible. It takes no lock.
  std::function<void()> wake_engine;
  bool has_fallen_back = false;
  std::optional<gpu::nccl::AlgorithmLimit> algorithms;
  std::unique_ptr<gpu::Staging> staging;
  std::shared_ptr<const NcclResources> nccl_resources;
  std::unique_ptr<LaunchThread> launches;
};

}  // namespace roundel
