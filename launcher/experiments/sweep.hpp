// `roundel sweep`.
#pragma once

#include "launcher/plan/layout.hpp"

namespace roundel::launcher {

/// How many trials a host runs at once, unless the user has said. Throws BadInput.
int count_slots(const Options& options, const Share& host, const Shape& shape);

/// Returns the exit status. Throws BadInput or LaunchError.
int sweep(const Options& options);

}  // namespace roundel::launcher
