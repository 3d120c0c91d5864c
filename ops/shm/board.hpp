// What the ranks of one host know of each other, whatever process sets they are in.
#pragma once

#include <memory>

#include "ops/buffer.hpp"
#include "ops/shm/doorbell.hpp"
#include "ops/shm/segment.hpp"

namespace roundel::shm {

enum class Fate : std::uint8_t {
  kAlive,
  kFailed,
  kLostAPeer,  // it has stopped too, but is not the one to blame
};

/// A doorbell and a sign of life for each local rank. Any thread may call anything.
class Board {
 public:
  static std::size_t bytes_for(std::size_t ranks) { return ranks * sizeof(Entry); }

  Board(std::shared_ptr<Segment> segment, std::size_t local_rank);

  [[nodiscard]] Doorbell& bell(std::size_t local_rank) const { return entries_[local_rank].bell; }

  /// Tells the others that this rank will answer no more, although its process may live on.
  void resign(Fate fate) const { own_->fate = fate; }

  /// A process that has ended without resigning has failed. Reads /proc: not for a hot loop.
  [[nodiscard]] Fate fate_of(std::size_t local_rank) const;

 private:
  struct alignas(kCacheLine) Entry {
    Doorbell bell;
    std::atomic<int> process;
    std::atomic<Fate> fate;
  };

  std::shared_ptr<Segment> segment_;
  Entry* entries_;
  Entry* own_;
};

}  // namespace roundel::shm
