// The watchdog's view of its own rank. On each tick it inspects the workers, the waits and the GPU
// work, and times them, so that none of those has to read a clock.
#pragma once

#include <utility>

#include "runtime/base/backoff.hpp"
#include "runtime/engine/waiters.hpp"
#include "runtime/p2p/endpoint.hpp"
#include "runtime/watchdog/submitters.hpp"

namespace roundel::watchdog {

/// Measures how long this rank has been stuck, and builds its Status. It is guarded by the engine's
/// progress lock, and owns none of its constructor's arguments.
class Observer {
 public:
  using Workers = std::vector<std::shared_ptr<ProcessSetWorker>>;

  Observer(const Workers& workers, const p2p::Endpoint& endpoint, const Waiters& waiters,
           const Submitters& submitters, const RankContext& context)
      : workers_(&workers),
        endpoint_(&endpoint),
        waiters_(&waiters),
        submitters_(&submitters),
        context_(&context) {}

  void tick();

  /// These four describe the last tick(), and need the lock to have been held since then.
  [[nodiscard]] Time now() const { return now_; }
  /// The age of the oldest thing that this rank needs the others for.
  [[nodiscard]] Time stuck_for() const { return std::max(oldest_, stalled_for_); }
  [[nodiscard]] bool has_waiter() const { return !waiters_->all().empty(); }
  [[nodiscard]] Status status() const;

 private:
  /// Measures how long a counter that should be moving has stood still.
  class StallTimer {
   public:
    Time update(std::uint64_t count, bool should_move, Time now) {
      if (std::exchange(count_, count) != count || !should_move) since_ = now;
      return now - since_;
    }

   private:
    std::uint64_t count_ = UINT64_MAX;
    Time since_{};
  };

  [[nodiscard]] Time age_of(const Operation& operation) const;
  /// The wait for something, if a thread is in one.
  [[nodiscard]] const Waiter* waiter_for(const Completion& completion) const;
  /// Adds an operation to the status, if there is room or a thread waits for it.
  void list(Status& status, int set, const Operation& operation, bool is_repeat,
            const SharedRanks& partners = {}) const;
  [[nodiscard]] bool is_blocked() const;

  const Workers* workers_;
  const p2p::Endpoint* endpoint_;
  const Waiters* waiters_;
  const Submitters* submitters_;
  const RankContext* context_;

  Clock::time_point last_tick_ = Clock::now();
  Time now_{};
  std::uint64_t activity_ = 0;
  Time quiet_for_{};
  Time stalled_for_{};
  Time oldest_{};
  Time in_rendezvous_for_{};
  StallTimer quiet_;
  StallTimer rendezvous_;
  StallTimer gpu_work_;
  StallTimer messages_;
  std::map<int, StallTimer> rounds_;  // by process set
};

}  // namespace roundel::watchdog
