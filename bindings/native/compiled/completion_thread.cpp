#include "bindings/native/compiled/completion_thread.hpp"

#include "bindings/native/compiled/call.hpp"
#include "runtime/base/threads.hpp"

namespace roundel::compiled {
namespace {

/// How often a GPU is asked whether it has finished, since it rings no doorbell.
constexpr std::chrono::microseconds kGpuPollPeriod{50};

bool has_ended(const Work& work) {
  if (!work.done()) return false;
  const StreamSync* sync = work.operation->stream_sync.get();
  if (sync == nullptr || !work.operation->completion.error().empty()) return true;
  try {
    sync->check();
    return sync->has_passed();
  } catch (const CollectiveError&) {
    return true;  // and the callback meets that error
  }
}

}  // namespace

CompletionThread& CompletionThread::get() {
  static auto* const instance = new CompletionThread;
  return *instance;
}

CompletionThread::CompletionThread() {
  start_thread("roundel finish", [this] { serve(); }).detach();
}

void CompletionThread::add(Work work, std::function<void(const Operation&)> callback) {
  const std::shared_ptr<Runtime> runtime = work.runtime;
  {
    const std::lock_guard lock(mutex_);
    added_.push_back({std::move(work), std::move(callback)});
    has_added_ = true;
  }
  arrival_.notify_one();
  runtime->wake();  // in case this thread is asleep in wait_for_any()
}

void CompletionThread::serve() {
  watchdog::become_helper_thread();
  std::list<Entry> in_flight;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      arrival_.wait(lock, [&] { return !in_flight.empty() || !added_.empty(); });
      in_flight.splice(in_flight.end(), added_);
      has_added_ = false;
    }
    wait_for_any(in_flight);
    in_flight.remove_if([](const Entry& entry) {
      if (!has_ended(entry.work)) return false;
      entry.callback(*entry.work.operation);
      return true;
    });
  }
}

void CompletionThread::wait_for_any(const std::list<Entry>& in_flight) {
  const auto is_on_the_gpu = [](const Entry& entry) {
    return entry.work.done() && !has_ended(entry.work);
  };
  if (std::ranges::any_of(in_flight, is_on_the_gpu))
    return std::this_thread::sleep_for(kGpuPollPeriod);
  const Work& oldest = in_flight.front().work;
  WaitOptions options = executor_wait_options(*oldest.runtime);
  options.or_until = [&] {
    return has_added_ ||
           std::ranges::any_of(in_flight, [](const Entry& entry) { return entry.work.done(); });
  };
  oldest.wait_for_end(options);
}

}  // namespace roundel::compiled
