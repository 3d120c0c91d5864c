// What the ranks' statuses show, and the words for it. Pure functions.
#pragma once

#include "runtime/watchdog/status.hpp"

namespace roundel::watchdog {

/// The ranks that were blocked at both times, with nothing done in between or for `grace`, and that
/// wait only for each other. Every status of `now` must have been asked for after all of `before`
/// had come, so that there was one moment at which all of them were blocked.
RankSet find_deadlock(const Statuses& before, const Statuses& now, Time grace);

/// A table of who waits for what and where, and the likely cause.
std::string explain_deadlock(const Statuses& statuses, const RankSet& deadlocked);

/// A plain value.
struct Lateness {
  /// Those that others wait for, and that are not themselves waiting.
  RankSet ranks;
  /// The operations that each rank has yet to submit, as lines in Horovod's form.
  std::string listing;
  Time longest_wait{};
};

/// Of operations that have been pending somewhere for `age` or more.
Lateness find_lateness(const Statuses& statuses, Time age);

/// The ranks whose rounds, transfers or GPU work have not moved for `age` or more.
RankSet find_jam(const Statuses& statuses, Time age);

}  // namespace roundel::watchdog
