// What a rank's process sets share on its GPU. Each part is made when it is first needed.
#pragma once

#include "ops/nccl/algorithms.hpp"
#include "ops/nccl/staging.hpp"
#include "runtime/gpu/launch_thread.hpp"
#include "runtime/submission/gpu_binding.hpp"

namespace roundel {

/// The stream and the fusion buffer that all of a rank's NCCL communicators share. One buffer is
/// enough because all NCCL work goes on this one stream, in one order. Only work on the stream may
/// touch the buffer's bytes; the rest is immutable.
struct NcclResources {
  gpu::Stream stream;
  std::shared_ptr<std::byte> buffer;
  std::size_t buffer_size;
};

/// What a rank's process sets share on its GPU. Each part is created when it is first needed. Any
/// thread may use `binding` and the atomics; the rest is guarded by the engine's progress lock.
struct Gpu {
  Gpu(ApiLoader load_api, int local_rank) : binding(std::move(load_api), local_rank) {}

  /// Releases the GPU's resources. Every ProcessSetWorker must have closed first.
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
  /// Whether a rerun must give the same bits. It affects only communicators that are created later.
  std::atomic<bool> is_deterministic{false};

  /// Tells the engine that a poll may now make progress. It takes no lock.
  std::function<void()> wake_engine;
  bool has_fallen_back = false;  // to staging through host memory, which is warned of once
  std::optional<gpu::nccl::AlgorithmLimit> algorithms;
  std::unique_ptr<gpu::Staging> staging;
  std::shared_ptr<const NcclResources> nccl_resources;
  std::unique_ptr<LaunchThread> launches;
};

}  // namespace roundel
