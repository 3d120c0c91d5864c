#include "runtime/submission/gpu_binding.hpp"

#include <fmt/format.h>

#include "runtime/submission/validation.hpp"

namespace roundel {

int GpuBinding::choose() {
  const std::lock_guard lock(mutex_);
  return follow_the_program();
}

int GpuBinding::follow_the_program() {
  if (allocation_stream_) return choice_;
  // CUDA numbers the GPUs in CUDA_VISIBLE_DEVICES from 0, whatever the entries are. So a rank that
  // sees one GPU takes that one, and ranks that outnumber the GPUs share them evenly.
  gpu::Api& api = load_api_();
  const int visible = gpu::count_devices(api);
  if (visible == 0) return kHost;
  choice_ = api.current_device().value_or(choice_ == kHost ? local_rank_ % visible : last_choice());
  return choice_;
}

int GpuBinding::need_gpu() {
  const int own = follow_the_program();
  if (own == kHost)
    throw CollectiveError(
        "a tensor is on a GPU, but no GPU is visible to Roundel; check CUDA_VISIBLE_DEVICES, and "
        "run `roundel doctor`");
  return own;
}

void GpuBinding::fix_choice(int ordinal) {
  if (allocation_stream_) return;
  const gpu::Device device(load_api_(), ordinal);
  device.call(&gpu::Api::prepare_device);
  events_ = std::make_shared<gpu::EventPool>(device);
  allocation_stream_ = std::make_unique<gpu::Stream>(device);
  allocation_stream_->prime_pool();
}

std::unique_ptr<StreamSync> GpuBinding::begin_internal_stream_sync() {
  const std::lock_guard lock(mutex_);
  fix_choice(need_gpu());
  return std::make_unique<StreamSync>(*allocation_stream_, *allocation_stream_, events_);
}

gpu::StreamHandle GpuBinding::stream_behind_all_work() {
  const std::lock_guard lock(mutex_);
  fix_choice(need_gpu());
  gpu::Event all_work = events_->take();
  all_work.record_all();
  allocation_stream_->wait(all_work);
  events_->give(std::move(all_work));
  return allocation_stream_->handle();
}

std::unique_ptr<StreamSync> GpuBinding::begin_stream_sync(const Request& request) {
  const std::lock_guard lock(mutex_);
  const int own = need_gpu();
  for (const Operand& operand : request.operands) {
    if (operand.device == kHost || operand.device == own) continue;
    throw UsageError(fmt::format(
        "{0} is on cuda:{1}, but this rank's GPU is cuda:{2}. Move it with .to(hvd.device()). If "
        "cuda:{1} is meant for this rank alone, call torch.cuda.set_device({1}) before init()",
        operand.label.empty() ? "the tensor" : "'" + operand.label + "'", operand.device, own));
  }
  if (!allocation_stream_ && gpu::Stream({load_api_(), own}, request.stream).is_capturing()) {
    throw UsageError(std::string(kNeedsWarmUp));
  }
  fix_choice(own);
  gpu::Stream origin(device(), request.stream);
  std::shared_ptr<Capture> capture = captures_.of(origin);
  if (capture) validate_capture(request);
  return std::make_unique<StreamSync>(std::move(origin), *allocation_stream_, events_,
                                      std::move(capture));
}

}  // namespace roundel
