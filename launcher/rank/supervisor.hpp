// What the driver starts for each rank. It starts the user's command, and answers for it.
#pragma once

namespace roundel::launcher {

/// The subcommands under which it runs. In a survey it only describes its host.
inline constexpr const char* kRankCommand = "_rank";
inline constexpr const char* kSurveyCommand = "_survey";

/// Returns the command's exit status.
int supervise_rank(bool is_survey);

}  // namespace roundel::launcher
