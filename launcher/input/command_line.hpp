// Turns a command line, and the files that it names, into Options.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// Parses the `arguments` that follow `roundel NAME`, and reads the files that they name. Throws
/// BadInput.
Options parse_options(std::string_view name, const Words& arguments);

}  // namespace roundel::launcher
