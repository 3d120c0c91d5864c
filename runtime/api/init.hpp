// From a bare process to a running Runtime, with the checks that explain a bad launch.
#pragma once

#include "ops/mpi/mpi_transport.hpp"
#include "runtime/api/runtime.hpp"

namespace roundel {

/// Starts MPI if the launch calls for it, and builds the Runtime. It is collective and blocking.
/// `threads` is as for RankResources::of_this_process(). The use of the hardware is examined only
/// if `is_first`. After ROUNDEL_START_TIMEOUT it ends the process, since MPI_Init cannot be
/// cancelled.
std::shared_ptr<Runtime> init_runtime(const Environment& environment, const WaitOptions& options,
                                      int threads, const mpi::Membership& membership,
                                      bool is_first);

}  // namespace roundel
