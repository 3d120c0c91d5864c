// `roundel run`.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// Returns the exit status.
int run(Options options);

/// Returns `status`, unless this process should rather die of the `signal` that ended its work.
int exit_status_after(int signal, int status);

}  // namespace roundel::launcher
