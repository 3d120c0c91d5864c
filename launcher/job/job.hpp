// One launch, from starting the driver to the end of the last rank.
#pragma once

#include "launcher/job/lobby.hpp"
#include "launcher/job/roster.hpp"

namespace roundel::launcher {

/// It borrows, for the length of a call.
struct Launch {
  const Options& options;
  const Shares& shares;
  std::string_view driver_name;
  Words driver_arguments;
  Environment driver_environment;
  /// All but what is known only once the ranks have called in.
  Start start;
  int start_timeout = 0;  // in seconds; 0 is none
};

/// A plain value.
struct Outcome {
  int status = 0;
  std::optional<Failure> failure;  // if a rank is to blame
  std::vector<Hello> hellos;       // by rank, if the status is 0
  int stopped_by = 0;              // the signal that ended it, if one did
};

/// It says itself why a job has failed. Signals are held back from its first call on, and handled
/// only during one.
Outcome run_job(Launch launch, Lobby lobby);

}  // namespace roundel::launcher
