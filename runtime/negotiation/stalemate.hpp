// Stalemate detection, which tells backward() when to stop waiting and defer its reduction.
#pragma once

#include <cstdint>

#include "runtime/negotiation/ballot.hpp"

namespace roundel {

/// Identifies one wait of this rank's program. 0 means that the program is not waiting.
using WaitId = std::uint64_t;

/// Detects a stalemate: every member of a process set is blocked, and no operation can become
/// ready. That takes two quiet rounds in a row with the same waits, because the ballots of one
/// round are cast at different times, and a member may have moved on since it cast its own. This is
/// one member's state. One thread at a time.
class StalemateDetector {
 public:
  /// Whether this wait still needs a round, to tell the other members of it or to confirm a
  /// stalemate.
  [[nodiscard]] bool has_news(WaitId wait) const { return wait != 0 && wait != reported_; }

  /// Returns what the next ballot is to say, given the wait that the program is in.
  WaitState cast(WaitId wait) {
    cast_ = wait;
    if (wait == 0) return WaitState::kRunning;
    return wait == suspected_ ? WaitState::kStillWaiting : WaitState::kWaiting;
  }

  /// Reads a round's merged ballot. Returns this rank's wait if it is in a stalemate, and else 0.
  WaitId tally(const Ballot& total) {
    const bool quiet = total.is_quiet();
    const bool suspicious = quiet && total.wait_state == WaitState::kWaiting;
    suspected_ = suspicious ? cast_ : 0;
    reported_ = quiet && !suspicious ? cast_ : 0;
    return total.wait_state == WaitState::kStillWaiting ? reported_ : 0;
  }

 private:
  WaitId cast_ = 0;       // the wait that was reported in the last ballot
  WaitId suspected_ = 0;  // the wait, if one quiet round has found every member blocked
  WaitId reported_ = 0;   // the wait, if it needs no further round
};

}  // namespace roundel
