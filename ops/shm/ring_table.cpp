#include "ops/shm/ring_table.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace roundel::shm {
namespace {

/// A ring fits in a core's cache. On a host with many ranks it is smaller, to bound the total.
std::size_t ring_size_for(std::size_t ranks) {
  constexpr std::size_t kBudget = std::size_t{64} << 20;
  return std::clamp<std::size_t>(std::bit_floor(kBudget / (ranks * ranks)), 4 << 10, 256 << 10);
}

}  // namespace

/// Two rings, each with a single writer and a single reader.
class RingTable::RingStream final : public ByteStream {
 public:
  RingStream(const RingTable& table, std::size_t peer, Doorbell& bell)
      : size_(ring_size_for(table.ranks_)),
        out_(ring_of(table, table.own_, peer)),
        in_(ring_of(table, peer, table.own_)),
        is_closed_(&table.closed_[peer].value),
        bell_(&bell) {}

  std::size_t write(std::span<const std::byte> bytes) override {
    const std::uint64_t position = *out_.written;
    const std::span room = run_at(out_, position, *out_.read + size_, bytes.size());
    std::memcpy(room.data(), bytes.data(), room.size());
    return advance(*out_.written, position, room.size());
  }

  std::size_t read(std::span<std::byte> bytes) override {
    const std::uint64_t position = *in_.read;
    const std::span arrived = run_at(in_, position, *in_.written, bytes.size());
    std::memcpy(bytes.data(), arrived.data(), arrived.size());
    return advance(*in_.read, position, arrived.size());
  }

  [[nodiscard]] bool has_ended() const override {
    return *is_closed_ != 0 && *in_.read == *in_.written;
  }

 private:
  struct Ring {
    std::atomic<std::uint64_t>* written;
    std::atomic<std::uint64_t>* read;
    std::byte* data;
  };

  [[nodiscard]] Ring ring_of(const RingTable& table, std::size_t from, std::size_t to) const {
    const std::size_t index = from * table.ranks_ + to;
    return {&table.counters_[2 * index].value, &table.counters_[2 * index + 1].value,
            table.rings_ + index * size_};
  }

  /// The contiguous bytes from `position` towards `end`. They are at most a quarter of the ring, so
  /// that the reader can copy one part out while the writer copies the next in.
  [[nodiscard]] std::span<std::byte> run_at(const Ring& ring, std::uint64_t position,
                                            std::uint64_t end, std::size_t most) const {
    const std::size_t offset = position & (size_ - 1);
    return {ring.data + offset, std::min({end - position, size_ - offset, size_ / 4, most})};
  }

  std::size_t advance(std::atomic<std::uint64_t>& counter, std::uint64_t position,
                      std::size_t count) const {
    if (count == 0) return 0;
    counter = position + count;
    bell_->ring();
    return count;
  }

  std::size_t size_;
  Ring out_;
  Ring in_;
  const std::atomic<std::uint64_t>* is_closed_;
  Doorbell* bell_;
};

std::size_t RingTable::bytes_for(std::size_t ranks) {
  return ranks * sizeof(Counter) + ranks * ranks * (2 * sizeof(Counter) + ring_size_for(ranks));
}

RingTable::RingTable(std::byte* memory, std::size_t ranks, std::size_t local_rank)
    : ranks_(ranks),
      own_(local_rank),
      closed_(reinterpret_cast<Counter*>(memory)),
      counters_(closed_ + ranks),
      rings_(reinterpret_cast<std::byte*>(counters_ + 2 * ranks * ranks)) {}

std::unique_ptr<ByteStream> RingTable::connect(std::size_t peer, Doorbell& bell) const {
  return std::make_unique<RingStream>(*this, peer, bell);
}

}  // namespace roundel::shm
