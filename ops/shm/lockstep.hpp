// The one synchronisation primitive under every shared-memory algorithm.
//
// Members advance through numbered steps together. In a step a member writes its own slot, and
// reads slots written one or two steps ago; then it waits until all have finished that step.
// Each member has three slots, used in turn, so a slot is rewritten only after its last reader
// has advanced, and no algorithm needs a closing barrier.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "ops/buffer.hpp"
#include "ops/shm/doorbell.hpp"
#include "ops/shm/segment.hpp"
#include "ops/task.hpp"

namespace roundel::shm {

/// One member's end. One thread at a time.
class Lockstep {
 public:
  struct Slot {
    std::uint64_t* length;  // for algorithms whose members do not know each other's sizes
    std::byte* data;        // chunk() bytes
  };

  static std::size_t bytes_for(std::size_t members, std::size_t chunk);

  /// `bells` has one doorbell for each member, and must outlive this.
  Lockstep(std::shared_ptr<Segment> segment, std::size_t member, std::vector<Doorbell*> bells,
           std::size_t chunk);

  [[nodiscard]] std::size_t member() const { return member_; }
  [[nodiscard]] std::size_t members() const { return bells_.size(); }
  /// A chunk holds one slice for each member, and a slice is a whole number of cache lines.
  [[nodiscard]] std::size_t slice() const { return slice_; }
  [[nodiscard]] std::size_t chunk() const { return slice_ * members(); }

  /// The slot that `member` wrote `age` steps ago; age 0 is this step's.
  [[nodiscard]] Slot slot(std::size_t member, std::size_t age) const {
    std::byte* start =
        slots_ + (member * kSlots + (step_ + kSlots - age) % kSlots) * (kCacheLine + chunk());
    return {reinterpret_cast<std::uint64_t*>(start), start + kCacheLine};
  }
  [[nodiscard]] Slot own_slot() const { return slot(member_, 0); }

  /// Ends this step. Await the result.
  auto advance() {
    counters_[member_].steps = ++step_;
    if (all_arrived()) ring_others();
    return until([this] { return all_arrived(); });
  }

  /// advance() for a step that the others do not expect: it also wakes those who are yet to come.
  auto advance_and_summon() {
    const auto arrival = advance();
    for (std::size_t other = 0; other < members(); ++other) {
      if (counters_[other].steps < step_) bells_[other]->ring();
    }
    return arrival;
  }

  [[nodiscard]] bool another_is_ahead() const {
    return std::any_of(counters_, counters_ + members(),
                       [this](const Counter& counter) { return counter.steps > step_; });
  }

 private:
  static constexpr std::size_t kSlots = 3;
  // Two lines, because CPUs prefetch them in pairs.
  struct alignas(2 * kCacheLine) Counter {
    std::atomic<std::uint64_t> steps;
  };

  [[nodiscard]] bool all_arrived() const {
    return std::all_of(counters_, counters_ + members(),
                       [this](const Counter& counter) { return counter.steps >= step_; });
  }
  void ring_others() const;

  std::shared_ptr<Segment> segment_;
  std::size_t member_;
  std::vector<Doorbell*> bells_;
  std::size_t slice_;
  Counter* counters_;
  std::byte* slots_;
  std::uint64_t step_ = 0;
};

}  // namespace roundel::shm
