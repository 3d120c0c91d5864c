// The program's blocked waits, for stalemates and for the watchdog.
#pragma once

#include <thread>

#include "runtime/engine/process_set_worker.hpp"
#include "runtime/watchdog/status.hpp"

namespace roundel {

/// When a wait returns although its operation is still pending.
enum class Defer : std::uint8_t {
  kNever,
  kWhenAllBlocked,  // every member is waiting, and nothing can become ready
  kAsLastResort,    // the same, and no member waits with kWhenAllBlocked
};

/// Lives on the waiting thread's stack. Others touch it only through Waiters.
struct Waiter {
  const Completion* completion;
  const ProcessSetWorker* worker;
  Defer defer;
  std::thread::id thread{};  // that it holds up
  bool counts_in_stalemate = false;
  WaitId id = 0;
  watchdog::CallSite call_site{};
  std::atomic<bool> has_deferred{false};

  [[nodiscard]] bool is_over() const { return completion->done() || has_deferred; }
};

/// Guarded by the engine's progress lock.
class Waiters {
 public:
  void add(Waiter& waiter);
  void remove(const Waiter& waiter) { std::erase(waiters_, &waiter); }

  /// Says which wait, if any, keeps this rank from submitting more to `lane` until another member
  /// of `lane` moves.
  [[nodiscard]] ProcessSetWorker::Cue cue_for(const ProcessSetWorker& worker) const;
  void release(const ProcessSetWorker::Stalemate& stalemate);

  [[nodiscard]] const std::vector<Waiter*>& all() const { return waiters_; }
  /// How many there have ever been.
  [[nodiscard]] std::uint64_t count() const { return last_id_; }

 private:
  std::vector<Waiter*> waiters_;
  WaitId last_id_ = 0;
};

}  // namespace roundel
