// The protocol of send and receive between two ranks, and its frames on a byte stream.
//
//   a small tensor:    Offer with the data ->                  <- Done
//   a large tensor:    Offer ->      <- Accept     Data ->     <- Done
//   a tensor on a GPU: Offer ->      <- Accept, and then NCCL carries it
//
// The receiver answers an Offer once it has a receive that matches, with Refuse if the tensor does
// not fit. So a send ends only when it has been received, whatever its size: a program that works
// with small tensors works with large ones, and no message is lost when its sender exits.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "ops/byte_stream.hpp"
#include "roundel/types.hpp"

namespace roundel::p2p {

/// What one rank tells the other. It travels as its bytes, so it has no padding. A plain value.
struct Frame {
  enum class Type : std::uint8_t { kOffer, kAccept, kData, kDone, kRefuse };

  /// A tensor of up to this many bytes follows its Offer, which saves a round trip.
  static constexpr std::size_t kMostEager = 16 << 10;

  Type type = Type::kOffer;
  DType dtype = DType::kUInt8;
  std::uint16_t is_on_gpu = 0;
  std::uint32_t context = 0;  // which of the process sets that the two ranks have shared
  std::uint64_t id = 0;       // of the send, among those of its rank
  std::int64_t tag = 0;
  std::uint64_t size = 0;  // of the tensor, in bytes

  /// Whether the tensor's bytes follow the frame.
  [[nodiscard]] bool has_payload() const {
    return type == Type::kData || (type == Type::kOffer && is_on_gpu == 0 && size <= kMostEager);
  }
};

/// Writes and reads the frames of one stream, a part at a time. One thread at a time.
class Link {
 public:
  /// Whoever takes the frames that arrive.
  class Reader {
   public:
    virtual ~Reader() = default;
    /// Returns room for the payload of a frame that has one.
    virtual std::byte* begin_payload(const Frame& frame) = 0;
    virtual void take(const Frame& frame) = 0;
  };

  explicit Link(std::unique_ptr<ByteStream> stream) : stream_(std::move(stream)) {}

  /// Queues a frame. `payload` must stay valid until it has been written, when `then` is called.
  void post(const Frame& frame, const std::byte* payload = nullptr,
            std::function<void()> then = {});
  /// Moves a bounded number of bytes each way, and returns whether there were any.
  bool poll(Reader& reader);

  /// Empties the queue as though it had been written. The stream is of no use afterwards.
  void discard_queued();
  [[nodiscard]] bool has_ended() const { return stream_->has_ended(); }

 private:
  struct Outgoing {
    Frame frame;
    const std::byte* payload;
    std::function<void()> then;
  };

  /// These return how many bytes they have moved.
  std::size_t write_some();
  std::size_t read_some(Reader& reader);
  void end_first();

  std::unique_ptr<ByteStream> stream_;
  std::deque<Outgoing> outgoing_;
  std::size_t written_ = 0;  // of the first of those, with its payload
  Frame incoming_;
  std::byte* destination_ = nullptr;  // of its payload
  std::size_t read_ = 0;
};

}  // namespace roundel::p2p
