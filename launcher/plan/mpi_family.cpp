// The only part of the launcher that differs between builds for Open MPI and for MPICH.
#include "launcher/plan/mpi_launcher.hpp"

namespace roundel::launcher {

bool is_built_with_mpich() { return ROUNDEL_BUILT_WITH_MPICH != 0; }

}  // namespace roundel::launcher
