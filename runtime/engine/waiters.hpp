// The list of the program's blocked waits, which stalemate detection and the watchdog read.
#pragma once

#include <thread>

#include "runtime/base/defer.hpp"
#include "runtime/engine/process_set_worker.hpp"
#include "runtime/watchdog/status.hpp"

namespace roundel {

/// One call of Engine::wait(). It lives on the waiting thread's stack, and other threads reach it
/// only through Waiters.
struct Waiter {
  const Completion* completion;
  /// The worker whose operation it waits for. With one, the wait can be part of a stalemate, if it
  /// is on the leading thread or may be deferred.
  const ProcessSetWorker* worker = nullptr;
  /// Whether the program is waiting for its peers' programs, which the watchdog must know.
  bool is_listed = worker != nullptr;
  Defer defer = Defer::kNever;
  /// The thread that this wait blocks. A framework's own thread waits on behalf of the leading one.
  std::thread::id thread{};
  bool counts_in_stalemate = false;
  WaitId id = 0;
  watchdog::CallSite call_site{};
  std::atomic<bool> has_deferred{false};

  [[nodiscard]] bool is_over() const { return completion->done() || has_deferred; }
};

/// The waits that have gone to sleep and not yet returned. It is guarded by the engine's progress
/// lock.
class Waiters {
 public:
  void add(Waiter& waiter);
  void remove(const Waiter& waiter) { std::erase(waiters_, &waiter); }

  /// Finds the wait, if any, that keeps this rank from submitting more to `worker` until another
  /// member of that process set acts.
  [[nodiscard]] ProcessSetWorker::PollInput poll_input_for(const ProcessSetWorker& worker) const;
  /// Defers the wait that is in the stalemate, if its Defer allows that.
  void release(const ProcessSetWorker::Stalemate& stalemate);

  [[nodiscard]] const std::vector<Waiter*>& all() const { return waiters_; }
  /// How many waits have ever been added.
  [[nodiscard]] std::uint64_t count() const { return last_id_; }

 private:
  std::vector<Waiter*> waiters_;
  WaitId last_id_ = 0;
};

}  // namespace roundel
