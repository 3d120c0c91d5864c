#include "runtime/gpu/launcher.hpp"

#include "runtime/base/threads.hpp"

namespace roundel {
namespace {

/// A stream's queue holds about a thousand commands, and an operation takes a few.
constexpr std::size_t kMostInFlight = 128;
/// How long the thread yields before it sleeps. A non-blocking NCCL call runs on one of NCCL's
/// threads, which may need this thread's core.
constexpr std::chrono::microseconds kYieldTime{500};

}  // namespace

Launcher::Launcher(const gpu::Device& device, NcclWatch& watch)
    : device_(device), watch_(&watch), thread_(start_thread("roundel-nccl", [this] { serve(); })) {}

template <typename Action>
bool Launcher::attempt(Action action) {
  try {
    const std::lock_guard calling(watch_->calls());
    watch_->check();
    const gpu::Device::Scope scope(device_);
    device_.check(scope.status());
    action();
    return true;
  } catch (const std::exception& error) {
    watch_->fail(error.what());
    return false;
  }
}

bool Launcher::has_room_for(std::size_t operations) {
  const auto fits = [&] { return watch_->in_flight_count() + operations <= kMostInFlight; };
  if (!fits() && !attempt([this] { watch_->inspect(); })) watch_->check();
  return fits();
}

Task Launcher::run(Task task, bool may_block) {
  if (!may_block) {
    if (!attempt([&] { finish(task); })) watch_->check();
    co_return;
  }
  is_done_ = false;
  {
    const std::lock_guard lock(mutex_);
    handed_over_ = std::make_unique<Task>(std::move(task));
  }
  changed_.notify_all();
  co_await until([this] { return is_done_.load(); });
}

bool Launcher::stop(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
  const bool has_ended = changed_.wait_until(lock, deadline, [this] { return has_ended_; });
  has_ended ? thread_.join() : thread_.detach();
  return has_ended;
}

void Launcher::finish(Task& task) {
  for (Clock::time_point idle_since; !task.done();) {
    watch_->check();
    if (task.poll()) {
      idle_since = {};
      continue;
    }
    if (idle_since == Clock::time_point()) idle_since = Clock::now();
    if (const Clock::duration idle = Clock::now() - idle_since; idle < kYieldTime) {
      std::this_thread::yield();
    } else {
      watch_->inspect();
      std::this_thread::sleep_for(kCoordinatorBackoff.sleep_after(idle, 1));
    }
  }
}

void Launcher::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return is_stopping_ || handed_over_; });
    std::unique_ptr<Task> task = std::move(handed_over_);
    if (is_stopping_) break;
    lock.unlock();
    const bool has_succeeded = attempt([&] { finish(*task); });
    task.reset();
    is_done_ = has_succeeded;
    watch_->notify();
    lock.lock();
  }
  has_ended_ = true;
  changed_.notify_all();
}

}  // namespace roundel
