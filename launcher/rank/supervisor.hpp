// The supervisor, which the MPI launcher starts for each rank. It pins and starts the user's
// command, relays its output and signals, and reports how it ended.
#pragma once

namespace roundel::launcher {

/// The hidden subcommands under which a supervisor runs. In a survey it only reports its host's
/// hardware.
inline constexpr const char* kRankCommand = "_rank";
inline constexpr const char* kSurveyCommand = "_survey";

/// Returns the command's exit status.
int supervise_rank(bool is_survey);

}  // namespace roundel::launcher
