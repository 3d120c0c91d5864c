// `roundel run`: one job, with its restarts and its report.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// Returns the exit status.
int run(Options options);

/// Returns `status`, unless the `signal` that ended the job was SIGINT and the status says so. This
/// process then dies of SIGINT itself.
int exit_status_after(int signal, int status);

}  // namespace roundel::launcher
