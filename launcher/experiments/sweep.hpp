// `roundel sweep`: runs independent trials on every GPU or core, and resumes after a kill.
#pragma once

#include "launcher/plan/layout.hpp"

namespace roundel::launcher {

/// How many trials a host runs at once, unless the user has said. Throws BadInput.
int count_workers(const Options& options, const HostShare& host, const Hardware& hardware);

/// Returns the exit status. Throws BadInput or LaunchError.
int sweep(const Options& options);

}  // namespace roundel::launcher
