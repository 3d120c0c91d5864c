// Sends and receives of ByteLists, whose bytes need not be contiguous as a message's must.
#pragma once

#include "ops/buffer.hpp"
#include "ops/byte_list.hpp"
#include "ops/net/peers.hpp"

namespace roundel::net {

/// Sends and receives ranges of lists. A contiguous range is transferred in place, any other is
/// copied through a buffer, and an empty one sends no message. Transport's threading rule applies.
class ListTransfers {
 public:
  /// Each list must stay valid until finish() has ended.
  void send(const Peers& peers, std::size_t to, ByteRange range) {
    if (range.size() == 0) return;
    const std::span<std::byte> message = message_for(range);
    range.list->read(range.offset, message.size(), message.data());
    transfers_.add(peers.send(to, message));
  }
  void receive(const Peers& peers, std::size_t from, ByteRange range) {
    if (range.size() == 0) return;
    const std::span<std::byte> message = message_for(range);
    arrivals_.emplace_back(range, message.data());
    transfers_.add(peers.receive(from, message));
  }

  Task finish() {
    co_await transfers_.finish();
    for (const auto& [range, data] : arrivals_) range.list->write(range.offset, range.size(), data);
    arrivals_.clear();
    buffers_in_use_ = 0;
  }

 private:
  std::span<std::byte> message_for(ByteRange range) {
    const std::span<std::byte> run = range.list->run_at(range.offset);
    if (run.size() >= range.size()) return run.first(range.size());
    if (buffers_in_use_ == buffers_.size()) buffers_.emplace_back();
    return {buffers_[buffers_in_use_++].reserve(range.size()), range.size()};
  }

  std::vector<Buffer> buffers_;
  std::size_t buffers_in_use_ = 0;
  std::vector<std::pair<ByteRange, const std::byte*>> arrivals_;
  Transfers transfers_;  // last, so that they are abandoned before their buffers are freed
};

}  // namespace roundel::net
