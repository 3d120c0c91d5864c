// The program's blocked waits, for stalemates and for the watchdog.
#pragma once

#include <thread>

#include "runtime/lane.hpp"
#include "runtime/watchdog/status.hpp"

namespace roundel {

/// When a wait returns although its operation is still pending.
enum class GiveWay : std::uint8_t {
  kNever,
  kInStalemate,  // every member is waiting, and nothing can become ready
  kInDeadlock,   // the same, and no member waits with kInStalemate
};

/// Lives on the waiting thread's stack. Others touch it only through Waiters.
struct Waiter {
  const Completion* completion;
  const Lane* lane;
  GiveWay give_way;
  std::thread::id thread{};  // that it holds up
  bool counts_in_stalemate = false;
  WaitId id = 0;
  watchdog::CallSite site{};
  std::atomic<bool> gave_way{false};

  [[nodiscard]] bool is_over() const { return completion->done() || gave_way; }
};

/// Guarded by the engine's progress lock.
class Waiters {
 public:
  void add(Waiter& waiter);
  void remove(const Waiter& waiter) { std::erase(waiters_, &waiter); }

  /// Says which wait, if any, keeps this rank from submitting more to `lane` until another member
  /// of `lane` moves.
  [[nodiscard]] Lane::Cue cue_for(const Lane& lane) const;
  void release(const Lane::Stalemate& stalemate);

  [[nodiscard]] const std::vector<Waiter*>& all() const { return waiters_; }
  /// How many there have ever been.
  [[nodiscard]] std::uint64_t count() const { return last_id_; }

 private:
  std::vector<Waiter*> waiters_;
  WaitId last_id_ = 0;
};

}  // namespace roundel
