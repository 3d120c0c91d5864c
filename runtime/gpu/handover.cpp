#include "runtime/gpu/handover.hpp"

#include <utility>

namespace roundel {

Handover::Handover(gpu::Stream origin, gpu::Stream janitor)
    : origin_(std::move(origin)),
      janitor_(std::move(janitor)),
      ready_(origin_.device()),
      done_(origin_.device()) {
  origin_.record(ready_);
}

Handover::~Handover() {
  if (result_.empty() && zeros_.empty()) return;
  if (state_ != State::kSubmitted && state_ != State::kEnded) return;
  try {
    if (state_ == State::kEnded) janitor_.wait(done_);
    janitor_.free(result_.data());
    janitor_.free(zeros_.data());
  } catch (const CollectiveError&) {
    // The device has failed, and its memory is of no more use to anyone.
  }
}

void Handover::allocate_result(std::size_t size) {
  result_ = {janitor_.allocate(size), size};
  mark_ready_after_janitor();
}

std::byte* Handover::allocate_zeros(std::size_t size) {
  zeros_ = {janitor_.allocate(size), size};
  janitor_.clear(zeros_);
  mark_ready_after_janitor();
  return zeros_.data();
}

void Handover::mark_ready_after_janitor() {
  janitor_.wait(ready_);
  janitor_.record(ready_);
}

void Handover::begin(const gpu::Stream& ours) {
  if (!std::exchange(has_begun_, true)) ours.wait(ready_);
}

void Handover::end(const gpu::Stream& ours) {
  ours.record(done_);
  state_ = State::kEnded;
}

void Handover::lose(std::string reason) {
  lost_because_ = std::move(reason);
  state_ = State::kLost;
}

void Handover::hand_back(gpu::StreamHandle consumer) const {
  if (state_ == State::kLost) throw CollectiveError(lost_because_);
  gpu::Stream(origin_.device(), consumer).wait(done_);
}

void Handover::take_result(void* destination, gpu::StreamHandle consumer) {
  hand_back(consumer);
  const gpu::Stream stream(origin_.device(), consumer);
  stream.copy(ByteList(result_.data(), result_.size()), ByteList(destination, result_.size()));
  stream.free(std::exchange(result_, {}).data());
}

bool Handover::has_passed() const { return state_ == State::kEnded && done_.has_passed(); }

bool Handover::is_in_use() const noexcept {
  try {
    return state_ != State::kSubmitted && !has_passed();
  } catch (const CollectiveError&) {
    return true;
  }
}

}  // namespace roundel
