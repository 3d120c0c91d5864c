// Lends threads to the lanes. A caller that waits drives them itself, so a blocking call costs no
// hand-over; the coordinator thread drives them while no caller does, and otherwise sleeps.
#pragma once

#include <functional>
#include <thread>

#include "runtime/base/backoff.hpp"
#include "runtime/engine/observer.hpp"
#include "runtime/engine/waiters.hpp"
#include "runtime/watchdog/watchdog.hpp"

namespace roundel {

struct WaitOptions {
  /// Called now and then, with no lock held. It may throw, which ends the wait but not the
  /// operation.
  std::function<void()> check_interrupt{};
  Defer defer = Defer::kNever;
  /// Called once in a long wait, on its thread and with no lock held.
  watchdog::CallSite (*locate)() = nullptr;
  /// Ends the wait early. It is asked after each step and each wake().
  std::function<bool()> or_until{};
  /// Until then the wait does not make this rank count as blocked.
  Clock::duration blocks_after{};
};

/// Any thread may call anything, but stop() from one only.
class Engine {
 public:
  explicit Engine(RankContext& context);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  void add(std::shared_ptr<ProcessSetWorker> worker);

  /// Call it after giving a lane something to do, unless a wait() follows at once.
  void wake();

  /// Names the thread whose waits block the program: at first, the one that made the engine.
  void lead_from_this_thread() { leading_thread_ = std::this_thread::get_id(); }

  [[nodiscard]] watchdog::Submitters& submitters() { return submitters_; }

  /// Makes every rank that shares a process set with this one fail with `reason`, and so on.
  void fail_everywhere(const std::string& reason);
  /// Fails this rank at once, for when a lane can no longer be closed by a vote.
  void abandon(const std::string& reason);

  /// Drives the lanes until `completion` is done, or returns false if it gave way first.
  /// `lane` is the one in which an operation is being waited for, if any. Such a wait makes this
  /// rank count as blocked if it is on the leading thread or may give way.
  bool wait(const Completion& completion, const ProcessSetWorker* worker,
            const WaitOptions& options);

  /// Ends the coordinator and drops the transport. Lanes that are still open fail, and their
  /// peers are given up.
  void stop();

 private:
  template <typename IsOver, typename BeforeSleep, typename NowAndThen>
  void drive(const Patience& patience, IsOver is_over, BeforeSleep before_sleep,
             NowAndThen now_and_then);
  void coordinate();
  void tick();
  [[nodiscard]] bool has_work() const { return woken_ || busy_; }

  // These need the progress lock.
  bool step(bool answer_when_idle = false);
  void drop_closed_workers();
  void leave_all(const std::string& failure);
  void consult_watchdog();
  void exchange_trace_messages();
  [[nodiscard]] RankSet gone_peers() const;
  void fail(const std::string& reason, shm::Liveness liveness = shm::Liveness::kFailed);

  RankContext* context_;
  std::atomic<std::thread::id> leading_thread_{std::this_thread::get_id()};
  shm::Doorbell own_bell_;
  shm::Doorbell* bell_;    // rung when a step may be possible, by peers too
  shm::Doorbell parking_;  // rung when the coordinator is needed
  std::atomic<int> callers_{0};
  std::atomic<bool> woken_{false};
  std::atomic<bool> busy_{false};
  std::atomic<bool> stopping_{false};
  watchdog::Submitters submitters_;

  std::mutex progress_;  // held for one step, never for a wait
  std::vector<std::shared_ptr<ProcessSetWorker>> workers_;
  Waiters waiters_;
  watchdog::Observer observer_;
  watchdog::Watchdog watchdog_;
  bool polling_ = false;
  bool progressed_since_tick_ = false;
  std::optional<std::string> failure_;

  std::thread coordinator_;
};

}  // namespace roundel
