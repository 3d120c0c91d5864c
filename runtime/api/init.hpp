// From a bare process to a running Runtime, with the checks that explain a bad launch.
#pragma once

#include "ops/mpi/mpi_transport.hpp"
#include "runtime/api/runtime.hpp"

namespace roundel {

/// Collective and blocking. `threads` is as for Situation::here(). The placement is examined only
/// if `is_first`. Past ROUNDEL_START_TIMEOUT it ends the process, as MPI cannot be called off.
std::shared_ptr<Runtime> init_runtime(const Environment& environment, const WaitOptions& options,
                                      int threads, const mpi::Membership& membership,
                                      bool is_first);

}  // namespace roundel
