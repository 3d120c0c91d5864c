// Failure detection among the ranks of one host, whatever process sets they are in.
#pragma once

#include <memory>

#include "ops/buffer.hpp"
#include "ops/shm/doorbell.hpp"
#include "ops/shm/segment.hpp"

namespace roundel::shm {

/// Whether a rank still takes part in the job, and if not, why.
enum class Liveness : std::uint8_t {
  kAlive,
  kFailed,
  kLostAPeer,  // it has stopped because a peer failed
};

/// A table in shared memory with each local rank's doorbell, process id and Liveness. Any thread
/// may call anything.
class LivenessTable {
 public:
  static std::size_t bytes_for(std::size_t ranks) { return ranks * sizeof(Entry); }

  LivenessTable(std::shared_ptr<Segment> segment, std::size_t local_rank);

  [[nodiscard]] Doorbell& bell(std::size_t local_rank) const { return entries_[local_rank].bell; }

  /// Tells the other ranks that this one will no longer respond, although its process may live on.
  void mark_stopped(Liveness liveness) const { own_->liveness = liveness; }

  /// A process that has exited without calling mark_stopped() counts as failed. This reads /proc,
  /// so keep it out of hot loops.
  [[nodiscard]] Liveness liveness_of(std::size_t local_rank) const;

 private:
  /// One rank's row of the table.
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
