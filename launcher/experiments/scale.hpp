// `roundel scale`: times a command in each setting, which is a count of ranks and a point of the
// grid. Each job runs with a report, and is killed once the report has enough steps.
#pragma once

#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// Whether the end of a failed job's output says that a GPU or a host ran out of memory.
bool tells_of_no_memory(std::string_view log);

/// Returns the exit status. Throws BadInput or LaunchError.
int scale(Options options);

}  // namespace roundel::launcher
