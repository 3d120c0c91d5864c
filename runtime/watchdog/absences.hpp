// Works out from the ranks' statuses who has not submitted what.
#pragma once

#include <utility>

#include "runtime/watchdog/status.hpp"

namespace roundel::watchdog {

/// Identifies an operation across ranks, by its process set and title.
using OperationKey = std::pair<int, std::string>;

/// The ranks that are known not to have submitted each pending operation, or the other half of a
/// send or a receive. Every rank may wait for an operation of its own that all the others lack, so
/// it keeps those that have submitted, and lists the rest only on request. Immutable.
class Absences {
 public:
  /// It leaves out the operations that have not been pending on any rank for `least_age`.
  Absences(const Statuses& statuses, Time least_age);

  [[nodiscard]] RankSet from(const OperationKey& key) const;
  [[nodiscard]] RankSet from_any() const;
  [[nodiscard]] std::vector<OperationKey> lacking_on(int rank) const;
  /// The age of the oldest operation that a rank lacks.
  [[nodiscard]] Time longest_wait() const { return longest_wait_; }

 private:
  /// The ranks that an operation needs, and those of them that it does not wait for.
  struct Call {
    SharedRanks expected;
    RankSet present;
  };

  std::multimap<OperationKey, Call> calls_;  // only those that somebody is absent from
  Time longest_wait_{};
};

}  // namespace roundel::watchdog
