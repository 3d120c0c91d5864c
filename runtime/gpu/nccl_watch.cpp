#include "runtime/gpu/nccl_watch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/base/threads.hpp"

namespace roundel {
namespace {

/// How often work in flight is checked. Results do not wait for this check, so the period bounds
/// only how late a failure is noticed.
constexpr std::chrono::milliseconds kWatchPeriod{10};
/// How long an abort waits for a call of NCCL's to return. NCCL does not promise that it is safe to
/// interrupt a blocking call, but one that is connecting to a dead peer would never end otherwise.
constexpr std::chrono::seconds kPatienceWithCalls{2};
constexpr std::size_t kMostNamed = 3;

std::string describe(const Operation& operation) {
  const std::vector<Operand>& operands = operation.request.operands;
  if (operands.empty() || operands.front().label.empty()) return operation.title();
  return fmt::format("{} (of '{}'{})", operation.title(), operands.front().label,
                     operands.size() > 1 ? " and others" : "");
}

/// Skips operations that have finished since the last check, but always names at least one.
std::string describe(const std::deque<std::shared_ptr<Operation>>& in_flight) {
  auto next =
      std::find_if(in_flight.begin(), std::prev(in_flight.end()),
                   [](const auto& operation) { return operation->stream_sync->is_in_use(); });
  std::vector<std::string> names;
  while (next != in_flight.end() && names.size() < kMostNamed) names.push_back(describe(**next++));
  const auto more = in_flight.end() - next;
  return fmt::format("{}{}", fmt::join(names, ", "),
                     more == 0 ? "" : fmt::format(" and {} more", more));
}

}  // namespace

NcclWatch::NcclWatch(const gpu::Device& device, int rank, const Log& log,
                     std::function<void()> notify)
    : device_(device),
      rank_(rank),
      log_(&log),
      notify_(std::move(notify)),
      thread_(start_thread("roundel-watch", [this] { run(); })) {}

void NcclWatch::watch(std::shared_ptr<gpu::Communicator> communicator) {
  const std::lock_guard lock(mutex_);
  communicators_.push_back(std::move(communicator));
}

void NcclWatch::watch(std::shared_ptr<Operation> operation) {
  const std::lock_guard lock(mutex_);
  check();
  in_flight_.push_back(std::move(operation));
  in_flight_count_ = in_flight_.size();
}

void NcclWatch::forget(const std::shared_ptr<gpu::Communicator>& communicator) {
  const std::lock_guard lock(mutex_);
  std::erase(communicators_, communicator);
}

void NcclWatch::inspect() {
  const std::lock_guard lock(mutex_);
  // Read the events before the errors, so that work which ended by failing is not taken for done.
  const auto unfinished =
      std::find_if(in_flight_.begin(), in_flight_.end(),
                   [](const auto& operation) { return !operation->stream_sync->has_passed(); });
  for (const auto& communicator : communicators_) {
    if (communicator->is_open()) communicator->check_health();
  }
  finished_count_ += static_cast<std::uint64_t>(unfinished - in_flight_.begin());
  in_flight_.erase(in_flight_.begin(), unfinished);
  in_flight_count_ = in_flight_.size();
}

void NcclWatch::check() const {
  if (has_failed_) throw CollectiveError(failure_);
}

void NcclWatch::abort(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (has_failed_) return;
  failure_ = reason;
  has_failed_ = true;
  changed_.notify_all();
}

void NcclWatch::fail(std::string_view cause) {
  std::unique_lock lock(mutex_);
  const std::string under_way =
      in_flight_.empty() ? "" : fmt::format("with {} under way, ", describe(in_flight_));
  lock.unlock();
  abort(fmt::format("on rank {}, {}{}", rank_, under_way, cause));
}

void NcclWatch::notify() {
  const std::lock_guard lock(mutex_);
  if (!is_stopped_) notify_();
}

bool NcclWatch::stop(Clock::time_point deadline) {
  abort("Roundel has been shut down on this rank");
  std::unique_lock lock(mutex_);
  const bool has_ended = changed_.wait_until(lock, deadline, [this] { return has_ended_; });
  is_stopped_ = true;
  has_ended ? thread_.join() : thread_.detach();
  return has_ended;
}

void NcclWatch::run() {
  const auto has_failed_within_a_period = [this] {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kWatchPeriod, [this] { return has_failed_.load(); });
  };
  try {
    device_.check(device_.api().set_device(device_.ordinal()));
    // It wakes by the clock alone, so that a launch need not wake it.
    while (!has_failed_within_a_period()) {
      if (in_flight_count_ == 0) continue;
      if (const std::unique_lock calling(calls_, std::try_to_lock); calling) inspect();
    }
  } catch (const std::exception& error) {
    fail(error.what());
  }
  abort_nccl();
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  changed_.notify_all();
}

void NcclWatch::abort_nccl() {
  notify();
  std::unique_lock calling(calls_, std::defer_lock);
  const Clock::time_point give_up = Clock::now() + kPatienceWithCalls;
  while (!calling.try_lock() && Clock::now() < give_up) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::unique_lock lock(mutex_);
  // The abort lets the program's stream go on with invalid data, so the failure is reported first.
  for (const auto& operation : in_flight_) operation->stream_sync->mark_lost(failure_);
  if (!in_flight_.empty() && !is_stopped_) {
    log_->write(Log::Level::kError, failure_ + ". GPU results that were under way are not valid");
  }
  const auto communicators = std::exchange(communicators_, {});
  const auto lost = std::exchange(in_flight_, {});
  lock.unlock();
  if (calling) calling.unlock();  // whoever gets it now finds the failure
  gpu::Communicator::abort(communicators);
  in_flight_count_ = 0;
}

}  // namespace roundel
