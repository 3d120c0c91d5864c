#include "runtime/p2p/link.hpp"

#include <utility>

namespace roundel::p2p {
namespace {

/// A long transfer must leave time for the other links, and for the collectives.
constexpr std::size_t kMostBytesInAPoll = std::size_t{1} << 20;

std::size_t length_of(const Frame& frame) {
  return sizeof frame + (frame.has_payload() ? frame.size : 0);
}

/// The rest of a frame's header, or else of its payload, after the first `done` bytes.
template <typename Header, typename Byte>
std::span<Byte> rest_of(Header& frame, Byte* payload, std::size_t done) {
  if (done < sizeof frame) return {reinterpret_cast<Byte*>(&frame) + done, sizeof frame - done};
  return {payload + (done - sizeof frame), length_of(frame) - done};
}

}  // namespace

void Link::post(const Frame& frame, const std::byte* payload, std::function<void()> then) {
  outgoing_.push_back({frame, payload, std::move(then)});
}

bool Link::poll(Reader& reader) {
  std::size_t total = 0;
  while (total < kMostBytesInAPoll) {
    const std::size_t read = read_some(reader);
    const std::size_t moved = read + write_some();
    if (moved == 0) break;
    total += moved;
  }
  stream_->flush();
  return total != 0;
}

std::size_t Link::write_some() {
  if (outgoing_.empty()) return 0;
  const Outgoing& first = outgoing_.front();
  const std::size_t count = stream_->write(rest_of(first.frame, first.payload, written_));
  written_ += count;
  if (written_ == length_of(first.frame)) end_first();
  return count;
}

std::size_t Link::read_some(Reader& reader) {
  const std::size_t count = stream_->read(rest_of(incoming_, destination_, read_));
  read_ += count;
  if (count == 0 || read_ < sizeof incoming_) return count;
  if (read_ == sizeof incoming_ && incoming_.has_payload()) {
    destination_ = reader.begin_payload(incoming_);
  }
  if (read_ == length_of(incoming_)) {
    read_ = 0;
    reader.take(incoming_);
  }
  return count;
}

void Link::discard_queued() {
  while (!outgoing_.empty()) end_first();
}

void Link::end_first() {
  const std::function<void()> then = std::move(outgoing_.front().then);
  outgoing_.pop_front();
  written_ = 0;
  if (then) then();
}

}  // namespace roundel::p2p
