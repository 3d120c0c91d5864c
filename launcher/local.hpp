// The local launcher, which takes the place of mpirun in a job on this host that has no MPI.
#pragma once

#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// Its hidden subcommand. The arguments are a count of ranks, and the task to start for each.
inline constexpr const char* kLocalCommand = "_local";

/// Starts the tasks, gives the first our standard input, and waits for all. As mpirun does, it ends
/// the others once one has failed, and returns that one's status.
int launch_locally(const Words& arguments);

}  // namespace roundel::launcher
