// What a rank answers when the watchdog of another asks what it is doing.
#pragma once

#include <chrono>
#include <map>

#include "runtime/base/rank_set.hpp"
#include "runtime/submission/proposal.hpp"

namespace roundel::watchdog {

/// Time as the watchdog counts it, which leaves out any that this process has spent stopped.
using Time = std::chrono::milliseconds;

/// Where the user's program waits, as far as its language can tell. A plain value.
struct CallSite {
  std::string line;   // such as "train.py:42"
  std::string guard;  // the condition on the rank that the call is under, if any
};

/// A plain value.
struct Status {
  struct Pending {
    int set = 0;
    std::string title;
    Kind kind = Kind::kBarrier;
    bool is_named = false;
    bool is_repeat = false;  // it has run before, as in a loop
    bool is_awaited = false;
    Time age{};
    CallSite call_site{};
  };

  /// Those that a thread waits for, and the oldest of the rest.
  std::vector<Pending> pending;
  std::size_t unlisted = 0;
  /// The members of each process set in which it has something under way.
  std::map<int, RankSet> members;
  /// Every thread that might submit is waiting, and no round is due.
  bool is_blocked = false;
  /// Changes whenever a step is taken or a wait begins.
  std::uint64_t activity = 0;
  Time quiet_for{};
  /// Time without progress in a round, a transfer or GPU work, none of which needs the program.
  Time jammed_for{};

  void encode(std::string& bytes) const;
  static Status decode(wire::Reader& reader);
};

using Statuses = std::map<int, Status>;  // by rank

}  // namespace roundel::watchdog
