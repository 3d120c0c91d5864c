// The progress engine: it polls every ProcessSetWorker of a rank, and its sends and receives, on
// whichever thread is available.
//
// A caller that waits polls the workers itself, so a blocking call needs no switch of threads. The
// coordinator, a background thread, polls them while work is pending and no caller is waiting, and
// otherwise sleeps.
#pragma once

#include <functional>
#include <thread>

#include "runtime/base/backoff.hpp"
#include "runtime/engine/observer.hpp"
#include "runtime/engine/waiters.hpp"
#include "runtime/watchdog/watchdog.hpp"

namespace roundel {

/// The options of a wait for an operation.
struct WaitOptions {
  /// Called periodically, with no lock held. It may throw, which ends the wait but not the
  /// operation.
  std::function<void()> check_interrupt{};
  Defer defer = Defer::kNever;
  /// Finds the line of the user's program that is waiting, for the watchdog's messages. It is
  /// called once in a long wait, on the waiting thread and with no lock held.
  watchdog::CallSite (*locate)() = nullptr;
  /// Ends the wait early by returning true. It is called after each poll and each wake().
  std::function<bool()> or_until{};
  /// How long the wait must last before this rank counts as blocked by it.
  Clock::duration blocks_after{};
};

/// Drives a rank's workers, and runs its watchdog. Only one thread may call stop(). Any thread may
/// call the rest.
class Engine {
 public:
  explicit Engine(RankContext& context);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  void add(std::shared_ptr<ProcessSetWorker> worker);
  /// The workers that have not closed.
  std::vector<std::shared_ptr<ProcessSetWorker>> workers();
  [[nodiscard]] p2p::Endpoint& endpoint() { return endpoint_; }

  /// Makes some thread poll. Call it after giving a worker something to do, unless wait() follows
  /// at once.
  void wake();
  /// Polls a few times on the calling thread, and calls wake() only if that leaves work unfinished.
  void try_to_finish(const Completion& completion);

  /// The worker's operations on GPU tensors that are not yet launched.
  std::vector<std::shared_ptr<Operation>> gpu_operations_of(ProcessSetWorker& worker);
  /// Watches for NCCL errors and dead peers until the device has finished the operation.
  void watch_on_gpu(std::shared_ptr<Operation> operation);

  /// Makes the caller the leading thread: the one whose waits block the program. At first that is
  /// the thread that constructed the engine.
  void lead_from_this_thread() { leading_thread_ = std::this_thread::get_id(); }

  [[nodiscard]] watchdog::Submitters& submitters() { return submitters_; }

  /// Fails this rank's process sets with `reason`. Their members then fail their other process sets
  /// too, so the failure spreads to every connected rank.
  void fail_everywhere(const std::string& reason);
  /// Fails this rank at once. It is for when a worker can no longer be closed by a round.
  void abandon(const std::string& reason);

  /// Polls until the waiter's completion is done. Returns false if the wait was deferred or ended
  /// early.
  bool wait(Waiter waiter, const WaitOptions& options);

  /// Ends the coordinator and destroys the transport. Workers that are still open fail, without
  /// waiting for their peers.
  void stop();

 private:
  /// Polls with backoff until `is_over()`.
  template <typename IsOver, typename BeforeSleep, typename NowAndThen>
  void drive(const Backoff& backoff, IsOver is_over, BeforeSleep before_sleep,
             NowAndThen now_and_then);
  void coordinate();
  void tick();
  [[nodiscard]] bool has_work() const { return woken_ || busy_; }

  // The methods from here on need the progress lock.

  /// Polls each worker once, and returns whether any made progress.
  bool poll(bool answer_when_idle = false);
  void run_in_pair(int peer, std::shared_ptr<Operation> operation);
  void drop_closed_workers();
  void leave_all(const std::string& failure);
  void consult_watchdog();
  void exchange_trace_messages();
  /// The ranks on this host that some operation needs, and that have died or failed.
  [[nodiscard]] RankSet gone_peers() const;
  void fail(const std::string& reason, shm::Liveness liveness = shm::Liveness::kFailed);

  RankContext* context_;
  std::atomic<std::thread::id> leading_thread_{std::this_thread::get_id()};
  shm::Doorbell own_bell_;          // used where there is no liveness table
  shm::Doorbell* bell_;             // rung when a poll may make progress, also by peers
  shm::Doorbell coordinator_bell_;  // rung when the coordinator is needed
  std::atomic<int> callers_{0};     // threads that are in wait()
  std::atomic<bool> woken_{false};
  std::atomic<bool> busy_{false};
  std::atomic<bool> stopping_{false};
  watchdog::Submitters submitters_;

  std::mutex progress_;  // the progress lock: held for a few polls, never for a wait
  std::vector<std::shared_ptr<ProcessSetWorker>> workers_;
  std::map<int, std::shared_ptr<ProcessSetWorker>> pairs_;  // by peer
  p2p::Endpoint endpoint_;
  Waiters waiters_;
  watchdog::Observer observer_;
  watchdog::Watchdog watchdog_;
  std::size_t polled_hops_ = 0;  // the most of any busy worker
  bool progressed_since_tick_ = false;
  std::optional<std::string> failure_;

  std::thread coordinator_;
};

}  // namespace roundel
