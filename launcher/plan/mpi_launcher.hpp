// Finds the MPI launcher, the program that starts a process for each rank: mpirun, srun or jsrun.
#pragma once

#include <cstdint>

#include "common/launch_info.hpp"
#include "launcher/input/allocation.hpp"
#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// An MPI launcher that has been found on this host. A plain value.
struct MpiLauncher {
  /// Which launcher it is. Each has its own command line.
  enum class Kind : std::uint8_t { kOpenMpi4, kOpenMpi5, kSpectrum, kMpich, kIntel, kSrun, kJsrun };

  Kind kind = Kind::kOpenMpi4;
  std::string program;
  std::string version{};  // of an mpirun, such as "Open MPI 4.1.4"
  std::string plugin{};   // for srun's --mpi; empty leaves that to the user's SLURM_MPI_TYPE
  std::string note{};     // a message, if it is not the launcher that the user may expect

  [[nodiscard]] LauncherKind launcher_kind() const;
  /// "mpirun", "srun" or "jsrun".
  [[nodiscard]] std::string_view name() const;
};

/// Whether Roundel was built with MPICH or a derivative, such as Intel MPI. That family and Open
/// MPI cannot start each other's programs.
bool is_built_with_mpich();

/// Identifies an mpirun by what `program --version` prints. Throws LaunchError for one that we do
/// not know.
MpiLauncher recognise_mpirun(std::string program, std::string_view version_output);

/// Looks for mpirun on the PATH, and beside this program. Throws LaunchError.
MpiLauncher find_mpirun(const Environment& environment);

/// Chooses the scheduler's own launcher, unless the flags call for mpirun. Throws BadInput or
/// LaunchError.
MpiLauncher choose_mpi_launcher(const Options& options, const Allocation& allocation,
                                const Environment& environment);

}  // namespace roundel::launcher
