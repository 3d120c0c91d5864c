// Runs a job from its first launch to its last. An MPI world cannot shrink, so each restart is a
// new launch.
#pragma once

#include "launcher/job/job.hpp"

namespace roundel::launcher {

/// Gives the outcome of the last launch. Throws BadInput or LaunchError.
Outcome run_with_restarts(Options options);

}  // namespace roundel::launcher
