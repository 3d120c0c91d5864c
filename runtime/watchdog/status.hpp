// The status that a rank sends when another rank's watchdog asks what it is doing.
#pragma once

#include <chrono>
#include <map>

#include "runtime/submission/proposal.hpp"
#include "runtime/watchdog/set_catalog.hpp"

namespace roundel::watchdog {

/// Time as the watchdog counts it. It leaves out any time that this process has spent suspended.
using Time = std::chrono::milliseconds;

inline std::int64_t in_seconds(Time time) { return time / std::chrono::seconds(1); }

/// The line of the user's program that is waiting, if the language binding can tell. A plain value.
struct CallSite {
  std::string line;   // such as "train.py:42"
  std::string guard;  // the condition on the rank that the call is under, if any
};

/// What one rank has pending, and whether it is making progress. A plain value.
struct Status {
  /// An operation that the rank has submitted, and that is not yet done.
  struct PendingOperation {
    int set = 0;
    std::string title;
    Kind kind = Kind::kBarrier;
    bool is_named = false;
    bool is_repeat = false;  // it has run before, as in a loop
    bool is_awaited = false;
    Time age{};
    CallSite call_site{};
    /// Of a send or a receive: the ranks that could end it. If there are several, this rank is
    /// listed with them, so that all who receive from any member of a process set have one set.
    SharedRanks partners{};
    std::int64_t tag = 0;  // of a send or a receive
  };

  /// The operations that a thread waits for, and the oldest of the rest.
  std::vector<PendingOperation> pending;
  std::size_t unlisted = 0;  // how many more operations are pending
  /// The members of each process set in which the rank has something under way, by the set's id.
  std::map<int, SharedRanks> members;
  /// Whether every thread that might submit is waiting, and no round is due.
  bool is_blocked = false;
  /// A counter that grows whenever a poll makes progress or a wait begins.
  std::uint64_t activity = 0;
  Time quiet_for{};  // the time since `activity` last changed
  /// The time without progress in a round, a transfer or GPU work. None of those waits for the
  /// program, so they should always move.
  Time stalled_for{};
  std::vector<SharedRanks> partners{};  // of all its sends and receives, each set once
  bool has_join = true;                 // whether messages may advise join(): see RankContext
  bool uses_gpu = false;                // whether the rank has ever sent a GPU tensor

  /// The sets of ranks whose programs could end something that this rank has under way.
  [[nodiscard]] std::vector<SharedRanks> needed() const;

  void encode(std::string& bytes) const;
  /// The result is whole only if no key has been added to `unknown`.
  static Status decode(wire::Reader& reader, const SetCatalog& catalog,
                       std::vector<SharedRanks::Key>& unknown);
};

using Statuses = std::map<int, Status>;  // by rank

}  // namespace roundel::watchdog
