#include "bindings/native/compiled/finisher.hpp"

#include <algorithm>

#include "bindings/native/compiled/call.hpp"
#include "runtime/base/threads.hpp"

namespace roundel::compiled {

Finisher& Finisher::get() {
  static auto* const finisher = new Finisher;
  return *finisher;
}

Finisher::Finisher() {
  start_thread("roundel finish", [this] { serve(); }).detach();
}

void Finisher::add(Work work, std::function<void(const Operation&)> then) {
  const std::shared_ptr<Runtime> runtime = work.runtime;
  {
    const std::lock_guard lock(mutex_);
    inbox_.push_back({std::move(work), std::move(then)});
    has_mail_ = true;
  }
  arrival_.notify_one();
  runtime->wake();  // in case the finisher is asleep in a wait
}

void Finisher::serve() {
  watchdog::become_helper_thread();
  std::list<Entry> in_flight;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      arrival_.wait(lock, [&] { return !in_flight.empty() || !inbox_.empty(); });
      in_flight.splice(in_flight.end(), inbox_);
      has_mail_ = false;
    }
    await_news(in_flight);
    in_flight.remove_if([](const Entry& entry) {
      if (!entry.work.done()) return false;
      entry.then(*entry.work.operation);
      return true;
    });
  }
}

void Finisher::await_news(const std::list<Entry>& in_flight) {
  const Work& oldest = in_flight.front().work;
  WaitOptions options = executors_wait(*oldest.runtime);
  options.or_until = [&] {
    return has_mail_ || std::any_of(in_flight.begin(), in_flight.end(),
                                    [](const Entry& entry) { return entry.work.done(); });
  };
  oldest.wait_for_end(options);
}

}  // namespace roundel::compiled
