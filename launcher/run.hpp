// `roundel run`: one job, with its restarts and its report.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// Returns the exit status.
int run(Options options);

/// Returns `status`, unless Ctrl-C ended the job. This process then kills itself with SIGINT.
int exit_status_after(int signal, int status);

}  // namespace roundel::launcher
