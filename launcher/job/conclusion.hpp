// From how a job has ended to its exit status and last lines. A pure function.
#pragma once

#include "launcher/job/roster.hpp"

namespace roundel::launcher {

/// A plain value.
struct Ending {
  bool has_started = false;
  int signal = 0;  // by which the user or the scheduler ended it; SIGPIPE for a lost reader
  bool was_killing_needed = false;
  bool is_restarting = false;  // the ranks have left for other hosts
  std::optional<Failure> failure;
  std::string problem;  // of the launch itself, and of no rank
  Words clues;          // worth saying only if the job has failed
  std::string driver;
  int driver_status = 0;
};

/// A plain value.
struct Conclusion {
  int status = 0;
  Words lines;
};

Conclusion conclude(const Ending& ending);

}  // namespace roundel::launcher
