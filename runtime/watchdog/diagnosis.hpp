// Pure functions that find deadlocks, late ranks and stalled transfers in the ranks' statuses, and
// write the messages about them.
#pragma once

#include "runtime/watchdog/status.hpp"

namespace roundel::watchdog {

/// Finds the ranks that are deadlocked: those that were blocked in both sets of statuses, made no
/// progress in between, have been idle for `grace`, and wait only for each other. Every status in
/// `now` must have been requested after all of `before` had arrived, so that there was one moment
/// at which all those ranks were blocked.
RankSet find_deadlock(const Statuses& before, const Statuses& now, Time grace);

/// Writes a table of which rank waits for what and where, followed by the likely cause.
std::string explain_deadlock(const Statuses& statuses, const RankSet& deadlocked);

/// The ranks that keep others waiting. A plain value.
struct Lateness {
  /// The ranks that others wait for, and that are not themselves waiting.
  RankSet ranks;
  /// The operations that each rank has yet to submit, as lines in Horovod's form.
  std::string listing;
  Time longest_wait{};
};

/// Finds the ranks that have not submitted an operation which has been pending elsewhere for `age`
/// or more.
Lateness find_lateness(const Statuses& statuses, Time age);

/// Finds the ranks whose round, transfer or GPU work has made no progress for `age` or more.
RankSet find_stalled_transfers(const Statuses& statuses, Time age);

/// The messages for a rank that does not answer, for a late rank, and for a stalled transfer.
/// `outcome` is a sentence that says whether the job ends or goes on.
std::string explain_silence(const RankSet& silent, int asker, Time time);
std::string explain_lateness(const Lateness& lateness, std::string_view outcome);
std::string explain_stalled_transfer(const Statuses& statuses, const RankSet& stalled, Time time,
                                     std::string_view outcome);

}  // namespace roundel::watchdog
