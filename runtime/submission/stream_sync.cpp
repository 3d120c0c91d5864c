#include "runtime/submission/stream_sync.hpp"

#include <utility>

namespace roundel {

StreamSync::StreamSync(gpu::Stream origin, gpu::Stream allocation_stream)
    : origin_(std::move(origin)),
      allocation_stream_(std::move(allocation_stream)),
      ready_(origin_.device()),
      done_(origin_.device()) {
  origin_.record(ready_);
}

StreamSync::~StreamSync() {
  if (result_.empty() && zeros_.empty()) return;
  if (state_ != State::kSubmitted && state_ != State::kEnded) return;
  try {
    if (state_ == State::kEnded) allocation_stream_.wait(done_);
    allocation_stream_.free(result_.data());
    allocation_stream_.free(zeros_.data());
  } catch (const CollectiveError&) {
    // The device has failed, and its memory is of no more use to anyone.
  }
}

void StreamSync::allocate_result(std::size_t size) {
  result_ = {allocation_stream_.allocate(size), size};
  mark_ready_after_allocation();
}

std::byte* StreamSync::allocate_zeros(std::size_t size) {
  zeros_ = {allocation_stream_.allocate(size), size};
  allocation_stream_.clear(zeros_);
  mark_ready_after_allocation();
  return zeros_.data();
}

void StreamSync::fill(std::span<std::byte> part, std::uint64_t word) {
  allocation_stream_.fill(part, word);
  mark_ready_after_allocation();
}

void StreamSync::mark_ready_after_allocation() {
  allocation_stream_.wait(ready_);
  allocation_stream_.record(ready_);
}

void StreamSync::begin(const gpu::Stream& ours) {
  if (!std::exchange(has_begun_, true)) ours.wait(ready_);
}

void StreamSync::end(const gpu::Stream& ours) {
  ours.record(done_);
  state_ = State::kEnded;
}

void StreamSync::mark_lost(std::string reason) {
  lost_because_ = std::move(reason);
  state_ = State::kLost;
}

void StreamSync::make_stream_wait(gpu::StreamHandle consumer) const {
  if (state_ == State::kLost) throw CollectiveError(lost_because_);
  gpu::Stream(origin_.device(), consumer).wait(done_);
}

void StreamSync::take_result(void* destination, gpu::StreamHandle consumer) {
  make_stream_wait(consumer);
  const gpu::Stream stream(origin_.device(), consumer);
  stream.copy(ByteList(result_.data(), result_.size()), ByteList(destination, result_.size()));
  stream.free(std::exchange(result_, {}).data());
}

bool StreamSync::has_passed() const { return state_ == State::kEnded && done_.has_passed(); }

bool StreamSync::is_in_use() const noexcept {
  try {
    return state_ != State::kSubmitted && !has_passed();
  } catch (const CollectiveError&) {
    return true;
  }
}

}  // namespace roundel
