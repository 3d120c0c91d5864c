// Runs the tasks that call NCCL.
//
// A task runs on the thread that polls the engine, if it is sure not to block. Any other goes to
// the launch thread, since an NCCL call that waits for a peer must not hold up the round of
// negotiation which that peer is waiting for, or the search for dead peers.
#pragma once

#include "runtime/gpu/nccl_watch.hpp"

namespace roundel {

/// A rank's launch thread, and the choice whether to use it. It takes one task at a time, under the
/// engine's progress lock.
class Launcher {
 public:
  /// `watch` must outlive it.
  Launcher(const gpu::Device& device, NcclWatch& watch);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  /// Destroy it only after stop() has returned true.
  ~Launcher() = default;

  /// Whether so many more operations are sure to fit in the queues of CUDA and NCCL, whose calls
  /// block while those are full. No task may be running. Throws CollectiveError after a failure.
  bool has_room_for(std::size_t operations);
  /// Runs `task`, which must own everything that it uses, because after a failure it may outlive
  /// the caller. An error aborts NCCL, and NcclWatch::check() then throws it.
  Task run(Task task, bool may_block);
  /// Waits for the thread to end. Returns false if it is still inside NCCL at the deadline, as in a
  /// first call that waits for a dead peer. Call NcclWatch::abort() first.
  bool stop(Clock::time_point deadline);

 private:
  /// Calls `action` with the right to call NCCL. Returns false if it has failed.
  template <typename Action>
  bool attempt(Action action);
  void finish(Task& task);
  void serve();

  gpu::Device device_;
  NcclWatch* watch_;
  std::atomic<bool> is_done_{false};  // the task that was last handed over

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Task> handed_over_;
  bool is_stopping_ = false;
  bool has_ended_ = false;

  std::thread thread_;
};

}  // namespace roundel
