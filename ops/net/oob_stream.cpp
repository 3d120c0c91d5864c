#include "ops/net/oob_stream.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace roundel::net {

void OobStream::deliver(std::string text) {
  if (text.empty()) {
    is_closed_ = true;
    return;
  }
  const std::size_t size = text.size() - sizeof read_by_peer_;
  std::memcpy(&read_by_peer_, &text[size], sizeof read_by_peer_);
  text.resize(size);
  if (size != 0) incoming_.push_back(std::move(text));
}

std::size_t OobStream::write(std::span<const std::byte> bytes) {
  const std::size_t count =
      std::min({bytes.size(), read_by_peer_ + window_ - written_, chunk() - outgoing_.size()});
  outgoing_.reserve(outgoing_.size() + count + sizeof read_);
  outgoing_.append(reinterpret_cast<const char*>(bytes.data()), count);
  written_ += count;
  if (outgoing_.size() == chunk()) flush();
  return count;
}

std::size_t OobStream::read(std::span<std::byte> bytes) {
  if (incoming_.empty()) return 0;
  const std::size_t count =
      incoming_.front().copy(reinterpret_cast<char*>(bytes.data()), bytes.size(), offset_);
  offset_ += count;
  read_ += count;
  if (offset_ == incoming_.front().size()) {
    incoming_.pop_front();
    offset_ = 0;
  }
  return count;
}

void OobStream::flush() {
  if (outgoing_.empty() && read_ - read_when_last_told_ < window_ / 4) return;
  read_when_last_told_ = read_;
  outgoing_.append(reinterpret_cast<const char*>(&read_), sizeof read_);
  send(std::exchange(outgoing_, {}));
}

void OobStream::send(std::string text) {
  if (!is_closed_) transport_->send_oob(kQueue, peer_, std::move(text));
}

}  // namespace roundel::net
