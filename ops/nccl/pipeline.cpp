#include "ops/nccl/pipeline.hpp"

namespace roundel::gpu {

const Stream& Pipeline::before() {
  if (!std::exchange(lets_packing_overtake_, true)) {
    resources_->main.record(resources_->packed);
    resources_->packing.wait(resources_->packed);
  }
  while (followed_by_packing_ < ready_.size())
    resources_->packing.wait(ready_[followed_by_packing_++]);
  has_packed_ = true;
  return resources_->packing;
}

Task Pipeline::make_room(std::size_t size) {
  if (taken_ + size > half_size_) co_await end_group();
}

std::byte* Pipeline::take(std::size_t size) {
  PipelineResources::Half& half = resources_->halves[half_];
  if (!half.memory) half.memory = resources_->main.device().allocate_fusion_buffer(half_size_);
  if (taken_ == 0 && half.released) before().wait(*half.released);
  return half.memory.get() + std::exchange(taken_, taken_ + size);
}

Task Pipeline::launch() {
  const Stream& main = resources_->main;
  if (std::exchange(has_packed_, false)) {
    resources_->packing.record(resources_->packed);
    main.wait(resources_->packed);
    followed_by_main_ = std::max(followed_by_main_, followed_by_packing_);
  }
  while (followed_by_main_ < ready_.size()) main.wait(ready_[followed_by_main_++]);
  if (!calls_.empty()) {
    communicator_->group([&] {
      for (const auto& call : calls_) call(main);
    });
    calls_.clear();
    if (!communicator_->is_blocking()) co_await communicator_->finish_call();
  }
  for (const auto& work : after_) work(main);
  after_.clear();
}

Task Pipeline::end_group() {
  co_await launch();
  if (std::exchange(taken_, 0) == 0) co_return;
  std::optional<Event>& released = resources_->halves[half_].released;
  if (!released) released.emplace(resources_->main.device());
  resources_->main.record(*released);
  half_ = 1 - half_;
}

Task Pipeline::finish() {
  co_await end_group();
  ready_.clear();
  lets_packing_overtake_ = true;
  followed_by_packing_ = followed_by_main_ = 0;
}

}  // namespace roundel::gpu
