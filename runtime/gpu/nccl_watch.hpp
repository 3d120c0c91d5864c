// Watches a rank's NCCL work for errors, and aborts it after a failure, so that a kernel which
// waits for a dead peer releases the program's stream.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "ops/nccl/communicator.hpp"
#include "runtime/base/backoff.hpp"
#include "runtime/base/log.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// The communicators and the operations in flight, and the thread that looks at them now and then.
/// Only one thread may call stop(). Any thread may call the rest.
class NcclWatch {
 public:
  /// `notify` is called when a launch is done, and on a failure.
  NcclWatch(const gpu::Device& device, int rank, const Log& log, std::function<void()> notify);
  NcclWatch(const NcclWatch&) = delete;
  NcclWatch& operator=(const NcclWatch&) = delete;
  /// Destroy it only after stop() has returned true.
  ~NcclWatch() = default;

  /// Whoever calls NCCL must hold this, and call check() once it has it.
  std::mutex& calls() { return calls_; }

  /// Polls the communicator for asynchronous errors, or the operation for completion, from now on.
  void watch(std::shared_ptr<gpu::Communicator> communicator);
  void watch(std::shared_ptr<Operation> operation);
  void forget(const std::shared_ptr<gpu::Communicator>& communicator);
  /// Polls them all at once, and throws CollectiveError if one has failed. It needs calls().
  void inspect();

  /// How many operations may still be running on the device, and how many have finished.
  [[nodiscard]] std::size_t in_flight_count() const { return in_flight_count_; }
  [[nodiscard]] std::uint64_t finished_count() const { return finished_count_; }

  /// Throws CollectiveError if NCCL or the device has failed. Nothing is launched after that.
  void check() const;
  /// Makes the thread abort all NCCL work and every communicator. It does not wait for that.
  void abort(const std::string& reason);
  /// Like abort(), for an error on this rank. It adds the operations in flight to the message.
  void fail(std::string_view cause);
  void notify();
  /// Aborts, and waits for the thread to end. Returns false if it is still inside NCCL at the
  /// deadline. Either way, the log and `notify` are not used again.
  bool stop(Clock::time_point deadline);

 private:
  void run();
  void abort_nccl();

  gpu::Device device_;
  int rank_;
  const Log* log_;
  std::function<void()> notify_;
  std::atomic<std::size_t> in_flight_count_{0};
  std::atomic<std::uint64_t> finished_count_{0};
  std::atomic<bool> has_failed_{false};
  std::mutex calls_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::shared_ptr<gpu::Communicator>> communicators_;
  std::deque<std::shared_ptr<Operation>> in_flight_;
  std::string failure_;  // fixed once has_failed_ is set
  bool has_ended_ = false;
  bool is_stopped_ = false;

  std::thread thread_;
};

}  // namespace roundel
