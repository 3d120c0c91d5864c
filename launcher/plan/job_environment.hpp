// What the ranks get from the user's environment. Pure functions.
#pragma once

#include "launcher/job/protocol.hpp"
#include "launcher/plan/mpi_launcher.hpp"

namespace roundel::launcher {

/// The user's variables and those that the flags set, less any that would give a process the wrong
/// rank. Throws BadInput if this process is itself a rank.
Environment job_environment(Environment own, const Options& options);

/// Which of the launcher's own streams are terminals. A plain value.
struct Terminals {
  bool output = false;
  bool errors = false;
};

/// The kStart message, as far as it is known before the launch.
Start start_for(const Options& options, const MpiLauncher& mpi_launcher, const Environment& job,
                Terminals terminals);

}  // namespace roundel::launcher
