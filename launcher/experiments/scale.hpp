// `roundel scale`: runs each setting with a report until that has enough steps, and then kills it.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// Whether the end of a failed job's output says that a GPU or a host had no room.
bool tells_of_no_memory(std::string_view log);

/// Returns the exit status. Throws BadInput or LaunchError.
int scale(Options options);

}  // namespace roundel::launcher
