// What the ranks of one host know of each other, whatever process sets they are in.
#pragma once

#include <memory>

#include "ops/buffer.hpp"
#include "ops/shm/doorbell.hpp"
#include "ops/shm/segment.hpp"

namespace roundel::shm {

enum class Liveness : std::uint8_t {
  kAlive,
  kFailed,
  kLostAPeer,  // it has stopped too, but is not the one to blame
};

/// A doorbell and a sign of life for each local rank. Any thread may call anything.
class LivenessTable {
 public:
  static std::size_t bytes_for(std::size_t ranks) { return ranks * sizeof(Entry); }

  LivenessTable(std::shared_ptr<Segment> segment, std::size_t local_rank);

  [[nodiscard]] Doorbell& bell(std::size_t local_rank) const { return entries_[local_rank].bell; }

  /// Tells the others that this rank will answer no more, although its process may live on.
  void mark_stopped(Liveness liveness) const { own_->liveness = liveness; }

  /// A process that has ended without resigning has failed. Reads /proc: not for a hot loop.
  [[nodiscard]] Liveness liveness_of(std::size_t local_rank) const;

 private:
  struct alignas(kCacheLine) Entry {
    Doorbell bell;
    std::atomic<int> process;
    std::atomic<Liveness> liveness;
  };

  std::shared_ptr<Segment> segment_;
  Entry* entries_;
  Entry* own_;
};

}  // namespace roundel::shm
