// Notices that every member of a process set is waiting, and that none has anything the others
// wait for. It takes two quiet rounds in a row with the same waits, because the ballots of one
// round are cast at different times: a member may have moved on since it voted.
#pragma once

#include "runtime/negotiation/ballot.hpp"

namespace roundel {

/// Identifies one wait of this rank's program. 0 means that it is not waiting.
using WaitId = std::uint64_t;

/// One member's state. One thread at a time.
class StalemateDetector {
 public:
  /// Whether the others have yet to hear of this wait.
  [[nodiscard]] bool has_news(WaitId wait) const { return wait != 0 && wait != reported_; }

  Stance cast(WaitId wait) {
    cast_ = wait;
    if (wait == 0) return Stance::kRunning;
    return wait == suspected_ ? Stance::kStillWaiting : Stance::kWaiting;
  }

  /// Returns the wait that is caught in a stalemate, or 0.
  WaitId tally(const Ballot& total) {
    const bool quiet = total.is_quiet();
    const bool suspicious = quiet && total.stance == Stance::kWaiting;
    suspected_ = suspicious ? cast_ : 0;
    reported_ = quiet && !suspicious ? cast_ : 0;
    return total.stance == Stance::kStillWaiting ? reported_ : 0;
  }

 private:
  WaitId cast_ = 0;
  WaitId suspected_ = 0;
  WaitId reported_ = 0;
};

}  // namespace roundel
