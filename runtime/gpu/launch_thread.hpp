// The one thread of a rank that calls NCCL, and that watches NCCL's work for errors.
//
// Waiting callers cannot do this thread's job, as they do the coordinator's. NCCL keeps the state
// of a launch in the thread that began it, and an NCCL call that blocks on a peer must not hold up
// the round of negotiation which that peer is waiting for.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "ops/nccl/communicator.hpp"
#include "runtime/base/log.hpp"
#include "runtime/gpu/launch_order.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// Runs launches in the order that LaunchOrder gives, and aborts NCCL after a failure. Only the
/// task of a launch may call watch(), and only one thread stop(). Any thread may call the rest.
class LaunchThread {
 public:
  /// A coroutine that makes NCCL calls on the launch thread. `task` must own everything that it
  /// uses, because after a failure it may outlive whoever waits for it.
  struct Launch {
    explicit Launch(Task coroutine) : task(std::move(coroutine)) {}

    Task task;
    std::atomic<bool> is_done{false};
  };

  /// `notify` is called from the thread when a launch is done, and on a failure.
  LaunchThread(const gpu::Device& device, int rank, const Log& log, std::function<void()> notify);
  LaunchThread(const LaunchThread&) = delete;
  LaunchThread& operator=(const LaunchThread&) = delete;
  ~LaunchThread() { stop(); }

  /// Queue a launch and then fix its time, as in LaunchOrder. Between the two calls, the launches
  /// of other process sets may have to wait.
  LaunchOrder::Time propose(int set);
  void settle(int set, LaunchOrder::Time time, std::shared_ptr<Launch> launch);
  /// Whether the device has operations that it is not known to have finished.
  [[nodiscard]] bool has_work_in_flight() const { return has_work_in_flight_; }
  /// How many operations the device is known to have finished.
  [[nodiscard]] std::uint64_t finished_count() const { return finished_count_; }
  /// Throws CollectiveError if NCCL or the device has failed. Nothing is launched after that.
  void check() const;
  /// Makes the thread abort all NCCL work and every communicator. It does not wait for that.
  void abort(const std::string& reason);
  /// Aborts, and waits a few seconds for the thread to end. Returns false if the thread is still
  /// inside NCCL, as in a blocking call that waits for a dead peer. This object must then never be
  /// destroyed.
  bool stop();

  /// Polls the communicator for asynchronous errors, or the operation for completion, from now on.
  void watch(std::shared_ptr<gpu::Communicator> communicator);
  void watch(std::shared_ptr<Operation> operation);

 private:
  void run();
  /// Sleeps until there is something to do, and returns the launch that is due, if any.
  std::shared_ptr<Launch> wait_for_work();
  void finish(Launch& launch);
  void check_work_in_flight();
  void notify();
  void abort_nccl(const std::string& reason);
  [[nodiscard]] std::string describe_failure(std::string_view cause) const;

  gpu::Device device_;
  int rank_;
  const Log* log_;
  std::function<void()> notify_;
  std::atomic<bool> has_work_in_flight_{false};
  std::atomic<std::uint64_t> finished_count_{0};
  std::atomic<bool> has_failed_{false};

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  LaunchOrder order_;
  std::map<int, std::shared_ptr<Launch>> launches_;  // by set
  std::string failure_;                              // fixed once has_failed_ is set
  bool has_ended_ = false;
  bool is_left_behind_ = false;  // by stop(); `log_` and `notify_` may then be gone

  // Only the launch thread touches these.
  std::vector<std::shared_ptr<gpu::Communicator>> communicators_;
  std::deque<std::shared_ptr<Operation>> in_flight_;

  std::thread thread_;
};

}  // namespace roundel
