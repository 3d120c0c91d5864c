#include "runtime/gpu/binding.hpp"

#include <fmt/format.h>

namespace roundel {

int Binding::choose() {
  const std::lock_guard lock(mutex_);
  return follow_the_program();
}

int Binding::follow_the_program() {
  if (janitor_) return choice_;
  // CUDA numbers what CUDA_VISIBLE_DEVICES shows from 0, whatever the entries are. So a rank that
  // is shown one GPU takes that one, and ranks that outnumber the GPUs share them evenly.
  gpu::Api& api = load_api_();
  const int visible = gpu::count_devices(api);
  if (visible == 0) return kHost;
  choice_ = api.current_device().value_or(choice_ == kHost ? local_rank_ % visible : last_choice());
  return choice_;
}

int Binding::need_gpu() {
  const int own = follow_the_program();
  if (own == kHost) throw CollectiveError("a tensor is on a GPU, but CUDA shows Roundel none");
  return own;
}

void Binding::fix_choice(int ordinal) {
  if (janitor_) return;
  const gpu::Device device(load_api_(), ordinal);
  device.call(&gpu::Api::prepare_device);
  janitor_ = std::make_unique<gpu::Stream>(device);
  janitor_->prime_pool();
}

std::unique_ptr<Handover> Binding::hand_over_own_work() {
  const std::lock_guard lock(mutex_);
  fix_choice(need_gpu());
  return std::make_unique<Handover>(*janitor_, *janitor_);
}

std::unique_ptr<Handover> Binding::hand_over(const Request& request) {
  std::unique_lock lock(mutex_);
  const int own = need_gpu();
  for (const Operand& operand : request.operands) {
    if (operand.device == kHost || operand.device == own) continue;
    throw UsageError(fmt::format(
        "{0} is on cuda:{1}, but this rank's GPU is cuda:{2}. Move it with .to(hvd.device()). If "
        "cuda:{1} is meant for this rank alone, call torch.cuda.set_device({1}) before init()",
        operand.label.empty() ? "the tensor" : "'" + operand.label + "'", operand.device, own));
  }
  fix_choice(own);
  lock.unlock();

  gpu::Stream origin(device(), request.stream);
  if (origin.is_capturing()) {
    throw UsageError(
        "the current stream is capturing a CUDA graph, and collectives cannot be part of one; make "
        "this call outside the capture");
  }
  return std::make_unique<Handover>(std::move(origin), *janitor_);
}

}  // namespace roundel
