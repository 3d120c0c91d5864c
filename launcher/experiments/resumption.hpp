// Matches the trials that a command lists with those stored in the sweep's folder, so that the
// sweep resumes.
#pragma once

#include "launcher/experiments/sweep_state.hpp"
#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// The trials that a command lists, with what is known of each. A plain value.
struct Resumption {
  std::vector<TrialRecord> entries;
  /// The count of trials that have ended in the folder, and whose commands are not listed.
  std::size_t unlisted = 0;
};

/// Finds the record of each trial, and numbers and stores those that are new. A trial is identified
/// by its command, its ranks and its sources, so others can be added and removed around it, and
/// undoing an edit brings its result back. Throws BadInput, and stores nothing, if a trial's
/// sources have changed and --if-changed does not say what to do.
Resumption resume(std::vector<Trial> trials, const Experiments& sweep, SweepState& state);

}  // namespace roundel::launcher
