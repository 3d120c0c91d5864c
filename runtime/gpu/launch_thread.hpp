// The one thread that calls NCCL and watches its work. Waiting callers cannot stand in for it, as
// they do for the coordinator: NCCL keeps the state of a launch in the thread that began it, and a
// call that blocks on a peer must not hold up the votes which that peer is waiting for.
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

/// The first group of calls is for any thread, but stop() from one only; the second is for tasks.
class LaunchThread {
 public:
  /// `task` owns all that it uses: after a failure it may outlast whoever waits for it.
  struct Launch {
    explicit Launch(Task work) : task(std::move(work)) {}

    Task task;
    std::atomic<bool> is_done{false};
  };

  /// `notify` is called from the thread when a launch is done, and on a failure.
  LaunchThread(const gpu::Device& device, int rank, const Log& log, std::function<void()> notify);
  LaunchThread(const LaunchThread&) = delete;
  LaunchThread& operator=(const LaunchThread&) = delete;
  ~LaunchThread() { stop(); }

  /// See LaunchOrder. Other sets wait from the first call to the second.
  LaunchOrder::Time propose(int set);
  void settle(int set, LaunchOrder::Time time, std::shared_ptr<Launch> launch);
  /// Whether the device has operations that it is not known to have finished.
  [[nodiscard]] bool has_work_in_flight() const { return has_work_in_flight_; }
  /// How many it is known to have finished.
  [[nodiscard]] std::uint64_t finished_count() const { return finished_count_; }
  /// Throws CollectiveError if NCCL or the device has failed. Nothing is launched after that.
  void check() const;
  /// Starts to kill all work and every communicator.
  void abort(const std::string& reason);
  /// Aborts, and waits a few seconds for the thread to end. If NCCL keeps it longer, as a blocking
  /// call that waits for a dead peer does, this returns false, and must then never be destroyed.
  bool stop();

  void watch(std::shared_ptr<gpu::Communicator> communicator);
  void watch(std::shared_ptr<Operation> operation);

 private:
  void run();
  /// Sleeps until there is something to do, and returns the launch that is due, if any.
  std::shared_ptr<Launch> wait_for_work();
  void finish(Launch& launch);
  void check_work_in_flight();
  void notify();
  void give_up(const std::string& reason);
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
  bool is_left_behind_ = false;  // by stop(), after which `log_` and `notify_` may be gone

  // The thread's own.
  std::vector<std::shared_ptr<gpu::Communicator>> communicators_;
  std::deque<std::shared_ptr<Operation>> in_flight_;

  std::thread thread_;
};

}  // namespace roundel
