// The program that starts the ranks: some mpirun, srun or jsrun.
#pragma once

#include <cstdint>

#include "common/origin.hpp"
#include "launcher/input/allocation.hpp"
#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// A plain value.
struct Driver {
  enum class Kind : std::uint8_t { kOpenMpi4, kOpenMpi5, kSpectrum, kMpich, kIntel, kSrun, kJsrun };

  Kind kind = Kind::kOpenMpi4;
  std::string program;
  std::string version{};  // of an mpirun, such as "Open MPI 4.1.4"
  std::string plugin{};   // for srun's --mpi; empty leaves that to the user's SLURM_MPI_TYPE
  std::string note{};     // on why it is not the one that the user may expect

  [[nodiscard]] Starter starter() const;
  /// "mpirun", "srun" or "jsrun".
  [[nodiscard]] std::string_view name() const;
};

/// Or with one of its family. Those and Open MPI cannot start each other's programs.
bool is_built_with_mpich();

/// From what `program --version` prints. Throws LaunchError for one that we do not know.
Driver recognise_mpirun(std::string program, std::string_view version_output);

/// Looks on the PATH, and beside this program. Throws LaunchError.
Driver find_mpirun(const Environment& environment);

/// A scheduler's own launcher, unless the flags call for mpirun. Throws BadInput or LaunchError.
Driver choose_driver(const Options& options, const Allocation& allocation,
                     const Environment& environment);

}  // namespace roundel::launcher
