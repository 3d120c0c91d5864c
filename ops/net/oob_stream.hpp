// A byte stream to a rank that shares no memory with this one, made of out-of-band messages.
#pragma once

#include <deque>

#include "ops/byte_stream.hpp"
#include "ops/transport.hpp"

namespace roundel::net {

/// A ByteStream with flow control as in TCP: each message ends with the number of bytes that its
/// sender has read so far, and a writer stays within a window of that number. An empty message
/// closes the stream. Transport's threading rule applies.
class OobStream final : public ByteStream {
 public:
  static constexpr OobQueue kQueue = OobQueue::kMessages;

  /// Both ends must have the same `window`, in bytes.
  OobStream(Transport& transport, int peer, std::size_t window)
      : transport_(&transport), peer_(peer), window_(window) {}

  /// Takes a message that the peer has sent to kQueue. All streams share that queue, so their owner
  /// reads it and passes each message to its stream.
  void deliver(std::string text);
  void close() { send({}); }

  std::size_t write(std::span<const std::byte> bytes) override;
  std::size_t read(std::span<std::byte> bytes) override;
  void flush() override;
  [[nodiscard]] bool has_ended() const override { return is_closed_ && incoming_.empty(); }

 private:
  /// Several messages are in flight, so that the copy of one overlaps the transfer of another.
  [[nodiscard]] std::size_t chunk() const { return window_ / 16; }
  void send(std::string text);

  Transport* transport_;
  int peer_;
  std::size_t window_;
  std::string outgoing_;
  std::deque<std::string> incoming_;
  std::size_t offset_ = 0;  // in the first of those
  std::uint64_t written_ = 0;
  std::uint64_t read_by_peer_ = 0;
  std::uint64_t read_ = 0;
  std::uint64_t read_when_last_told_ = 0;
  bool is_closed_ = false;
};

}  // namespace roundel::net
