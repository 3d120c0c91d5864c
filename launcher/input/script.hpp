// Turns a Python script or module, which torchrun takes in place of a command, into a command.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// The options' command, with this installation's Python before it if it is a module, or a .py file
/// that cannot run by itself. Throws LaunchError.
Words with_python(const Options& options, const Environment& environment);

}  // namespace roundel::launcher
