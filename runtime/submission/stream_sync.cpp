#include "runtime/submission/stream_sync.hpp"

#include <utility>

namespace roundel {

StreamSync::StreamSync(gpu::Stream origin, gpu::Stream allocation_stream,
                       std::shared_ptr<gpu::EventPool> events, std::shared_ptr<Capture> capture)
    : origin_(std::move(origin)),
      allocation_stream_(std::move(allocation_stream)),
      events_(std::move(events)),
      capture_(std::move(capture)),
      ready_(events_->take()),
      done_(events_->take()) {
  origin_.record(ready_);
}

StreamSync::~StreamSync() {
  const bool has_memory = !result_.empty() || !zeros_.empty();
  if (has_memory && (state_ == State::kSubmitted || state_ == State::kEnded)) {
    try {
      if (state_ == State::kEnded) allocation_stream_.wait(done_);
      allocation_stream_.free(result_.data());
      allocation_stream_.free(zeros_.data());
    } catch (const CollectiveError&) {
      // The device has failed, and its memory is of no more use to anyone.
    }
  }
  events_->give(std::move(ready_));
  events_->give(std::move(done_));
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

const gpu::Event& StreamSync::begin() const {
  if (capture_ && origin_.capture() != capture_->id) {
    throw CollectiveError(
        "the capture of a CUDA graph has ended before one of its collectives was part of it; wait "
        "for each of them within the capture");
  }
  return ready_;
}

void StreamSync::end(const gpu::Stream& ours) {
  ours.record(done_);
  State expected = State::kCommitted;
  state_.compare_exchange_strong(expected, State::kEnded);  // unless it has just been lost
}

void StreamSync::mark_lost(std::string reason) {
  lost_because_ = std::move(reason);
  state_ = State::kLost;
}

void StreamSync::check() const {
  if (state_ == State::kLost) throw CollectiveError(lost_because_);
}

void StreamSync::make_stream_wait(gpu::StreamHandle consumer) const {
  check();
  if (capture_ && !is_capture_open()) return;  // it ran nothing, and its events are of no more use
  gpu::Stream(origin_.device(), consumer).wait(done_);
}

void StreamSync::take_result(void* destination, gpu::StreamHandle consumer) {
  make_stream_wait(consumer);
  const gpu::Stream stream(origin_.device(), consumer);
  stream.copy(ByteList(result_.data(), result_.size()), ByteList(destination, result_.size()));
  stream.free(std::exchange(result_, {}).data());
}

bool StreamSync::has_passed() const { return state_ == State::kEnded && done_.has_passed(); }

bool StreamSync::is_capture_open() const {
  return capture_->resources.main.capture() == capture_->id;
}

bool StreamSync::is_in_use() const noexcept {
  try {
    if (state_ == State::kSubmitted) return false;
    return capture_ ? is_capture_open() : !has_passed();
  } catch (const CollectiveError&) {
    return true;
  }
}

}  // namespace roundel
