// What a rank's process sets share on its GPU.
#pragma once

#include "ops/nccl/nccl_library.hpp"
#include "ops/nccl/pipeline.hpp"
#include "ops/nccl/staging.hpp"
#include "runtime/gpu/launch_order.hpp"
#include "runtime/gpu/launcher.hpp"
#include "runtime/submission/gpu_binding.hpp"

namespace roundel {

/// What all of a rank's NCCL communicators share. One fusion buffer is enough, because their work
/// goes on the same streams, in one order.
struct NcclContext {
  /// Throws CollectiveError if there is no room for a fusion buffer of twice `half` bytes.
  NcclContext(const gpu::Device& device, std::size_t half, int rank, const Log& log,
              std::function<void()> notify);

  std::size_t half_size;
  std::shared_ptr<std::byte> registrable;  // the buffer, if NCCL has allocated it
  std::shared_ptr<std::byte> buffer;
  gpu::PipelineResources resources;  // for the task that the launcher runs
  LaunchOrder order;                 // guarded by the engine's progress lock
  NcclWatch watch;
  Launcher launcher;
};

/// Each part is created when it is first needed. Any thread may use `binding` and the atomics; the
/// rest is guarded by the engine's progress lock.
struct GpuContext {
  GpuContext(ApiLoader load_api, int local_rank) : binding(std::move(load_api), local_rank) {}
  GpuContext(const GpuContext&) = delete;
  GpuContext& operator=(const GpuContext&) = delete;
  ~GpuContext() { stop(); }

  /// Releases the GPU's resources. Every ProcessSetWorker must have closed first.
  void stop();

  GpuBinding binding;
  std::atomic<bool> uses_nccl{false};
  /// Whether a rerun must give the same bits. It affects only communicators that are created later.
  std::atomic<bool> is_deterministic{false};

  /// Tells the engine that a poll may now make progress. It takes no lock.
  std::function<void()> wake_engine;
  bool has_fallen_back = false;  // to staging through host memory, which is warned of once
  std::optional<gpu::nccl::AlgorithmLimit> algorithms;
  std::unique_ptr<gpu::Staging> staging;
  std::unique_ptr<NcclContext> nccl;
};

}  // namespace roundel
