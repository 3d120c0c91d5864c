// `roundel run`: from the options to a plan, and from that to a job.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// Returns the exit status.
int run(Options options);

}  // namespace roundel::launcher
