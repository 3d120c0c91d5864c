// The barrier and the ring of buffers in shared memory, on which all collectives within a host are
// built.
//
// An algorithm runs in *phases*, with a barrier after each: a rank does its part, sets its *flag*
// to the phase's number, and waits for every other rank's flag.
//
// Each rank owns a *ring* of three buffers, which any rank may read or write. A barrier normally
// *turns* all the rings. A buffer is addressed by how many turns ago it was the current one:
//
//                      buffer A      buffer B      buffer C
//                    +-------------+-------------+-------------+
//   at the start     | 0 (current) | 2           | 1           |
//   after one turn   | 1           | 0 (current) | 2           |
//   after two turns  | 2           | 1           | 0 (current) |
//                    +-------------+-------------+-------------+
//
// So what a rank writes to buffer(rank, 0) before a turn, its peers read from buffer(rank, 1)
// after.
//
// There is no barrier between two algorithms, so a fast rank may be in the first phase of one while
// a slow rank is still in the last phase of the one before. Three rules make that safe:
//   1. An algorithm's first phase touches only the current buffers, and ends with a turn.
//   2. Its last phase touches only the buffers of 1 and 2 turns ago.
//   3. In any phase, the bytes that one rank writes are touched by no other.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "ops/buffer.hpp"
#include "ops/shm/doorbell.hpp"
#include "ops/shm/segment.hpp"
#include "ops/task.hpp"

namespace roundel::shm {

/// Whether a barrier turns the rings. They do not turn while ranks reuse the same slices, as in the
/// two-shot allreduce.
enum class Ring : std::uint8_t { kTurn, kStay };

/// One rank's handle to the barrier and the rings of its group. One thread at a time.
class Lockstep {
 public:
  /// A few bytes that share a cache line with a rank's flag, and so reach its peers with the flag.
  struct InlinePayload {
    static constexpr std::size_t kBytes = 48;

    std::uint64_t length;  // for algorithms whose ranks do not know each other's sizes
    std::array<std::byte, kBytes> bytes;
  };

  static std::size_t bytes_for(std::size_t group_size, std::size_t chunk);

  /// `bells` has one doorbell for each group rank, and must outlive this.
  Lockstep(std::shared_ptr<Segment> segment, std::size_t group_rank, std::vector<Doorbell*> bells,
           std::size_t chunk);

  [[nodiscard]] std::size_t group_rank() const { return group_rank_; }
  [[nodiscard]] std::size_t group_size() const { return bells_.size(); }
  /// Sizes in bytes. A buffer holds one *chunk*, which has one *slice* for each rank. A slice is a
  /// whole number of cache lines.
  [[nodiscard]] std::size_t slice() const { return slice_; }
  [[nodiscard]] std::size_t chunk() const { return slice_ * group_size(); }

  /// The buffer of `group_rank` that was current `turns_ago` turns ago.
  [[nodiscard]] std::byte* buffer(std::size_t group_rank, std::size_t turns_ago) const {
    return buffers_ +
           (group_rank * kRingSize + (turns_ + kRingSize - turns_ago) % kRingSize) * chunk();
  }
  /// The payload that `group_rank` wrote `phases_ago` phases ago, whether or not the rings turned.
  [[nodiscard]] InlinePayload& payload(std::size_t group_rank, std::size_t phases_ago) const {
    return flag(group_rank, phase_ + 1 - phases_ago).payload;
  }
  /// Where a message of `size` bytes goes: in the inline payload if it fits, and otherwise in the
  /// buffer. The rings must have turned at every barrier since the message was written.
  [[nodiscard]] std::byte* buffer_for(std::size_t size, std::size_t group_rank,
                                      std::size_t turns_ago) const {
    return size <= InlinePayload::kBytes ? payload(group_rank, turns_ago).bytes.data()
                                         : buffer(group_rank, turns_ago);
  }

  /// Arrives at the barrier that ends this phase. Await the result to wait for the other ranks.
  auto advance(Ring ring = Ring::kTurn) {
    if (ring == Ring::kTurn) ++turns_;
    ++phase_;
    flag(group_rank_, phase_).phase = phase_;
    if (all_arrived()) wake_others();
    return until([this] { return all_arrived(); });
  }

  /// advance() for a phase that the other ranks do not expect. It also wakes those yet to arrive.
  auto advance_and_wake() {
    const auto arrival = advance();
    for (std::size_t other = 0; other < group_size(); ++other) {
      if (!has_ended(other, phase_)) bells_[other]->ring();
    }
    return arrival;
  }

  /// Whether another rank has arrived at a barrier that this rank has not reached.
  [[nodiscard]] bool another_is_ahead() const {
    for (std::size_t other = 0; other < group_size(); ++other) {
      if (has_ended(other, phase_ + 1)) return true;
    }
    return false;
  }

 private:
  static constexpr std::size_t kRingSize = 3;
  /// The number of a phase that a rank has ended. Each rank uses kRingSize flags in rotation. They
  /// are two cache lines apart, because CPUs prefetch lines in pairs.
  struct alignas(2 * kCacheLine) Flag {
    std::atomic<std::uint64_t> phase;
    InlinePayload payload;
  };

  [[nodiscard]] Flag& flag(std::size_t group_rank, std::uint64_t phase) const {
    return flags_[group_rank * kRingSize + phase % kRingSize];
  }
  [[nodiscard]] bool has_ended(std::size_t group_rank, std::uint64_t phase) const {
    return flag(group_rank, phase).phase == phase;
  }
  [[nodiscard]] bool all_arrived() const {
    for (std::size_t other = 0; other < group_size(); ++other) {
      if (other != group_rank_ && !has_ended(other, phase_)) return false;
    }
    return true;
  }
  void wake_others() const;

  std::shared_ptr<Segment> segment_;
  std::size_t group_rank_;
  std::vector<Doorbell*> bells_;
  std::size_t slice_;
  Flag* flags_;
  std::byte* buffers_;
  std::uint64_t phase_ = 0;  // how many phases this rank has ended
  std::uint64_t turns_ = 0;
};

}  // namespace roundel::shm
