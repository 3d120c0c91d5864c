#include "runtime/gpu/launch_thread.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/base/backoff.hpp"
#include "runtime/base/threads.hpp"

namespace roundel {
namespace {

/// How often work in flight is checked. Results do not wait for this check, so the period bounds
/// only how late a failure is noticed.
constexpr std::chrono::milliseconds kWatchPeriod{10};
/// How long the thread yields before it sleeps. A non-blocking NCCL call runs on one of NCCL's
/// threads, which may need this thread's core.
constexpr std::chrono::microseconds kYieldTime{500};
constexpr std::chrono::seconds kStopTimeout{5};
constexpr std::size_t kMostNamed = 3;

std::string describe(const Operation& operation) {
  const std::vector<Operand>& operands = operation.request.operands;
  if (operands.front().label.empty()) return operation.title();
  return fmt::format("{} (of '{}'{})", operation.title(), operands.front().label,
                     operands.size() > 1 ? " and others" : "");
}

}  // namespace

LaunchThread::LaunchThread(const gpu::Device& device, int rank, const Log& log,
                           std::function<void()> notify)
    : device_(device),
      rank_(rank),
      log_(&log),
      notify_(std::move(notify)),
      thread_(start_thread("roundel-nccl", [this] { run(); })) {}

LaunchOrder::Time LaunchThread::propose(int set) {
  const std::lock_guard lock(mutex_);
  return order_.propose(set);
}

void LaunchThread::settle(int set, LaunchOrder::Time time, std::shared_ptr<Launch> launch) {
  {
    const std::lock_guard lock(mutex_);
    order_.settle(set, time);
    launches_[set] = std::move(launch);
  }
  changed_.notify_one();
}

void LaunchThread::check() const {
  if (has_failed_) throw CollectiveError(failure_);
}

void LaunchThread::abort(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (has_failed_) return;
    failure_ = reason;
    has_failed_ = true;
  }
  changed_.notify_all();
}

bool LaunchThread::stop() {
  abort("Roundel has been shut down on this rank");
  std::unique_lock lock(mutex_);
  is_left_behind_ = !changed_.wait_for(lock, kStopTimeout, [this] { return has_ended_; });
  if (thread_.joinable()) is_left_behind_ ? thread_.detach() : thread_.join();
  return !is_left_behind_;
}

void LaunchThread::watch(std::shared_ptr<gpu::Communicator> communicator) {
  communicators_.push_back(std::move(communicator));
}

void LaunchThread::watch(std::shared_ptr<Operation> operation) {
  in_flight_.push_back(std::move(operation));
  has_work_in_flight_ = true;
}

void LaunchThread::run() {
  // Declared outside the try block, so that the task's memory is freed only after NCCL's abort.
  std::shared_ptr<Launch> launch;
  try {
    device_.check(device_.api().set_device(device_.ordinal()));
    while (!has_failed_) {
      launch = wait_for_work();
      if (launch) finish(*launch);
      launch.reset();
      check_work_in_flight();
    }
  } catch (const std::exception& error) {
    abort(describe_failure(error.what()));
  }
  abort_nccl(failure_);
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  changed_.notify_one();
}

std::shared_ptr<LaunchThread::Launch> LaunchThread::wait_for_work() {
  std::unique_lock lock(mutex_);
  std::optional<int> due;
  const auto is_needed = [&] { return has_failed_ || (due = order_.take_next()).has_value(); };
  if (in_flight_.empty()) {
    changed_.wait(lock, is_needed);
  } else {
    changed_.wait_for(lock, kWatchPeriod, is_needed);
  }
  return due ? std::move(launches_.extract(*due).mapped()) : nullptr;
}

void LaunchThread::finish(Launch& launch) {
  Clock::time_point last_progress = Clock::now();
  while (!launch.task.done()) {
    check();
    const Clock::duration idle = Clock::now() - last_progress;
    if (launch.task.poll()) {
      last_progress = Clock::now();
    } else if (idle < kYieldTime) {
      std::this_thread::yield();
    } else {
      check_work_in_flight();
      std::this_thread::sleep_for(polling_interval(kCoordinatorBackoff, idle));
    }
  }
  launch.is_done = true;
  notify();
}

void LaunchThread::notify() {
  const std::lock_guard lock(mutex_);
  if (!is_left_behind_) notify_();
}

void LaunchThread::check_work_in_flight() {
  std::erase_if(communicators_, [](const auto& communicator) { return !communicator->is_open(); });
  // Read the events before the errors, so that work which ended by failing is not taken for done.
  const auto unfinished =
      std::find_if(in_flight_.begin(), in_flight_.end(),
                   [](const auto& operation) { return !operation->stream_sync->has_passed(); });
  for (const auto& communicator : communicators_) communicator->check_health();
  finished_count_ += static_cast<std::uint64_t>(unfinished - in_flight_.begin());
  in_flight_.erase(in_flight_.begin(), unfinished);
  has_work_in_flight_ = !in_flight_.empty();
}

void LaunchThread::abort_nccl(const std::string& reason) {
  // The abort lets the program's stream go on with invalid data, so the failure is reported first.
  for (const auto& operation : in_flight_) operation->stream_sync->mark_lost(reason);
  if (const std::lock_guard lock(mutex_); !in_flight_.empty() && !is_left_behind_) {
    log_->write(Log::Level::kError, reason + ". GPU results that were under way are not valid");
  }
  notify();
  gpu::Communicator::abort(communicators_);
  communicators_.clear();
  in_flight_.clear();
  has_work_in_flight_ = false;
}

std::string LaunchThread::describe_failure(std::string_view cause) const {
  if (in_flight_.empty()) return fmt::format("on rank {}, {}", rank_, cause);
  // Skip operations that have finished since the last check, but always name at least one.
  auto next =
      std::find_if(in_flight_.begin(), std::prev(in_flight_.end()),
                   [](const auto& operation) { return operation->stream_sync->is_in_use(); });
  std::vector<std::string> names;
  while (next != in_flight_.end() && names.size() < kMostNamed) names.push_back(describe(**next++));
  const auto more = in_flight_.end() - next;
  return fmt::format("on rank {}, with {}{} under way, {}", rank_, fmt::join(names, ", "),
                     more == 0 ? "" : fmt::format(" and {} more", more), cause);
}

}  // namespace roundel
