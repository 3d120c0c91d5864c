// The one synchronisation primitive under every shared-memory algorithm.
//
// Members advance through numbered steps together: each does its part of a step, and then waits
// until all have. Each member has three slots, which turn as a step ends, so that the one of age 0
// gets age 1. An algorithm's last step is the first of the next, with no barrier between, which is
// safe by these rules:
//   its first step touches only slots of age 0, and turns them;
//   its last step touches only those of ages 1 and 2;
//   in any step, bytes that a member writes are touched by no other.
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

/// Whether the slots turn as a step ends. They stay while members pass cells back and forth.
enum class Slots : std::uint8_t { kTurn, kStay };

/// One member's end. One thread at a time.
class Lockstep {
 public:
  /// It shares a cache line with the news that its step has ended, and so arrives with it.
  struct Note {
    static constexpr std::size_t kBytes = 48;

    std::uint64_t length;  // for algorithms whose members do not know each other's sizes
    std::array<std::byte, kBytes> bytes;
  };

  static std::size_t bytes_for(std::size_t group_size, std::size_t chunk);

  /// `bells` has one doorbell for each member, and must outlive this.
  Lockstep(std::shared_ptr<Segment> segment, std::size_t group_rank, std::vector<Doorbell*> bells,
           std::size_t chunk);

  [[nodiscard]] std::size_t group_rank() const { return group_rank_; }
  [[nodiscard]] std::size_t group_size() const { return bells_.size(); }
  /// A chunk holds one slice for each member, and a slice is a whole number of cache lines.
  [[nodiscard]] std::size_t slice() const { return slice_; }
  [[nodiscard]] std::size_t chunk() const { return slice_ * group_size(); }

  /// The chunk() bytes of `member` that had age 0 `age` turns ago.
  [[nodiscard]] std::byte* slot(std::size_t group_rank, std::size_t age) const {
    return slots_ + (group_rank * kSlots + (turn_ + kSlots - age) % kSlots) * chunk();
  }
  /// What `member` wrote `age` steps ago, whether or not the slots have turned.
  [[nodiscard]] Note& note(std::size_t group_rank, std::size_t age) const {
    return stamp(group_rank, step_ + 1 - age).note;
  }
  /// Where a message of `size` bytes goes: in the note if it fits, and else in the slot.
  [[nodiscard]] std::byte* buffer_for(std::size_t size, std::size_t group_rank,
                                      std::size_t age) const {
    return size <= Note::kBytes ? note(group_rank, age).bytes.data() : slot(group_rank, age);
  }

  /// Ends this step. Await the result.
  auto advance(Slots slots = Slots::kTurn) {
    if (slots == Slots::kTurn) ++turn_;
    ++step_;
    stamp(group_rank_, step_).step = step_;
    if (all_arrived()) ring_others();
    return until([this] { return all_arrived(); });
  }

  /// advance() for a step that the others do not expect: it also wakes those who are yet to come.
  auto advance_and_wake() {
    const auto arrival = advance();
    for (std::size_t other = 0; other < group_size(); ++other) {
      if (!has_ended(other, step_)) bells_[other]->ring();
    }
    return arrival;
  }

  [[nodiscard]] bool another_is_ahead() const {
    for (std::size_t other = 0; other < group_size(); ++other) {
      if (has_ended(other, step_ + 1)) return true;
    }
    return false;
  }

 private:
  static constexpr std::size_t kSlots = 3;
  // Two lines apart, because CPUs prefetch them in pairs.
  struct alignas(2 * kCacheLine) Stamp {
    std::atomic<std::uint64_t> step;
    Note note;
  };

  [[nodiscard]] Stamp& stamp(std::size_t group_rank, std::uint64_t step) const {
    return stamps_[group_rank * kSlots + step % kSlots];
  }
  [[nodiscard]] bool has_ended(std::size_t group_rank, std::uint64_t step) const {
    return stamp(group_rank, step).step == step;
  }
  [[nodiscard]] bool all_arrived() const {
    for (std::size_t other = 0; other < group_size(); ++other) {
      if (other != group_rank_ && !has_ended(other, step_)) return false;
    }
    return true;
  }
  void ring_others() const;

  std::shared_ptr<Segment> segment_;
  std::size_t group_rank_;
  std::vector<Doorbell*> bells_;
  std::size_t slice_;
  Stamp* stamps_;
  std::byte* slots_;
  std::uint64_t step_ = 0;  // how many have ended here
  std::uint64_t turn_ = 0;
};

}  // namespace roundel::shm
