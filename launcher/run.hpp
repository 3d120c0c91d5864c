// `roundel run`.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// Returns the exit status.
int run(Options options);

}  // namespace roundel::launcher
