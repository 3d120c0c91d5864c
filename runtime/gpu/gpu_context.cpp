#include "runtime/gpu/gpu_context.hpp"

namespace roundel {
namespace {

constexpr std::chrono::seconds kStopTimeout{5};

}  // namespace

NcclContext::NcclContext(const gpu::Device& device, std::size_t half, int rank, const Log& log,
                         std::function<void()> notify)
    : half_size(half),
      registrable(device.allocate_through_nccl(2 * half)),
      buffer(registrable ? registrable : device.allocate_fusion_buffer(2 * half)),
      resources(device),
      watch(device, rank, log, std::move(notify)),
      launcher(device, watch) {
  resources.halves[0].memory = buffer;
  resources.halves[1].memory = {buffer, buffer.get() + half};
}

void GpuContext::stop() {
  if (nccl) {
    const Clock::time_point deadline = Clock::now() + kStopTimeout;
    const bool has_watch_ended = nccl->watch.stop(deadline);
    // A thread that is stuck in NCCL may still use any of it.
    if (!nccl->launcher.stop(deadline) || !has_watch_ended) std::ignore = nccl.release();
  }
  nccl.reset();
  algorithms.reset();
  staging.reset();
  uses_nccl = false;
}

}  // namespace roundel
