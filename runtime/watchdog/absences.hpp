// Works out from the ranks' statuses who has not submitted what.
#pragma once

#include <utility>

#include "runtime/watchdog/status.hpp"

namespace roundel::watchdog {

/// Identifies an operation across ranks, by its process set and title.
using OperationKey = std::pair<int, std::string>;

/// The ranks that are known not to have submitted each pending operation, or the other half of a
/// send or a receive. To keep memory linear in the number of ranks, it stores the ranks that have
/// submitted, and lists the others only on request. Immutable.
class Absences {
 public:
  /// It leaves out the operations that have not been pending on any rank for `least_age`.
  Absences(const Statuses& statuses, Time least_age);

  [[nodiscard]] RankSet from(const OperationKey& key) const;
  [[nodiscard]] RankSet from_any() const;
  [[nodiscard]] std::vector<OperationKey> lacking_on(int rank) const;
  /// The age of the oldest operation that a rank lacks.
  [[nodiscard]] Time longest_wait() const { return longest_wait_; }
  /// The ranks in which every thread that might submit is waiting.
  [[nodiscard]] const RankSet& blocked() const { return blocked_; }

 private:
  /// The ranks that an operation needs, and those of them that it does not wait for.
  struct Call {
    SharedRanks expected;
    RankSet present;
  };

  std::multimap<OperationKey, Call> calls_;  // only those that somebody is absent from
  Time longest_wait_{};
  RankSet blocked_;
};

}  // namespace roundel::watchdog
