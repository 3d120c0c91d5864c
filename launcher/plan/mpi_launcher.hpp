// Finds the MPI launcher, the program that starts a process for each rank: mpirun, srun or jsrun,
// or for a job on this host that needs no MPI, Roundel's local launcher.
#pragma once

#include <cstdint>

#include "common/launch_info.hpp"
#include "launcher/input/allocation.hpp"
#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// An MPI launcher that has been found on this host. A plain value.
struct MpiLauncher {
  /// Which launcher it is. Each has its own command line.
  enum class Kind : std::uint8_t {
    kOpenMpi4,
    kOpenMpi5,
    kSpectrum,
    kMpich,
    kIntel,
    kSrun,
    kJsrun,
    kLocal
  };

  Kind kind = Kind::kOpenMpi4;
  std::string program;
  std::string version{};  // of an mpirun, such as "Open MPI 4.1.4"
  std::string plugin{};   // for srun's --mpi; empty leaves that to the user's SLURM_MPI_TYPE
  std::string note{};     // a message, if it is not the launcher that the user may expect
  bool gives_mpi = true;  // otherwise the ranks meet through Unix sockets

  [[nodiscard]] LauncherKind launcher_kind() const;
  /// "mpirun", "srun", "jsrun" or "the local launcher".
  [[nodiscard]] std::string_view name() const;
};

/// Identifies an mpirun by what `program --version` prints. Throws LaunchError for one that we do
/// not know.
MpiLauncher recognise_mpirun(std::string program, std::string_view version_output);

/// The first of find_mpiruns(). Throws LaunchError.
MpiLauncher find_mpirun(const Environment& environment);

/// Chooses the scheduler's own launcher, unless the flags call for mpirun. A job on one host gets
/// MPI only if there is one, and its command may call it. Throws BadInput or LaunchError.
MpiLauncher choose_mpi_launcher(const Options& options, const Allocation& allocation,
                                const Environment& environment, bool is_on_this_host);

}  // namespace roundel::launcher
