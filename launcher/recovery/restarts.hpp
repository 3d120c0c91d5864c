// A job from its first launch to its last. MPI's worlds do not shrink, so each is a new one.
#pragma once

#include "launcher/job/job.hpp"

namespace roundel::launcher {

/// Gives the outcome of the last launch. Throws BadInput or LaunchError.
Outcome run_with_restarts(Options options);

}  // namespace roundel::launcher
