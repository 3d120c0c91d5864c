#include "runtime/startup/launch_errors.hpp"

#include <fmt/format.h>

#include "common/text.hpp"

namespace roundel {
namespace {

constexpr std::string_view kHowToMatch =
    "Start the job with that library's mpirun, or name the launcher's library in "
    "ROUNDEL_MPI_LIBRARY, and for mpi4py in MPI4PY_LIBMPI";

}  // namespace

std::string explain_missing_mpi(const LaunchInfo& launch, std::span<const std::string> command) {
  const std::string line = join_shell_words(command);
  if (!launch.rendezvous.empty()) {
    return fmt::format(
        "the program has started MPI, as mpi4py does, but {} gives it no MPI world, so each rank "
        "has one of its own. Start the job with: roundel run --mpi -np {} {}",
        name_of(launch.launcher_kind), launch.size, line);
  }
  if (launch.launcher_kind == LauncherKind::kTorchrun && launch.local_size > 0 &&
      launch.local_size < launch.size) {
    return fmt::format(
        "torchrun has started this job on several hosts, and across hosts Roundel needs MPI's "
        "launcher. Instead of torchrun on every host, run this command once (in a batch job, leave "
        "out -H): roundel run -H HOST,HOST... --nproc-per-node {} {}",
        launch.local_size, line);
  }
  return fmt::format(
      "{} says that there are {} processes, but no launcher that Roundel knows started them, so "
      "each would train alone. For one process, unset RANK and WORLD_SIZE. Otherwise start the job "
      "with this command, which also sets those variables: roundel run -np {} {}",
      name_of(launch.launcher_kind), launch.size, launch.size, line);
}

std::string explain_lone_tasks(const LaunchInfo& launch, std::string_view library,
                               std::string_view origin) {
  std::string fix(kHowToMatch);
  if (launch.launcher_kind == LauncherKind::kSrun) {
    fix = fmt::format("Use `srun --mpi={}` (see `srun --mpi=list`), or `roundel run --mpi`",
                      library.starts_with("Open MPI") ? "pmix" : "pmi2");
    if (library.starts_with("Intel")) {
      fix += ". Under srun, Intel MPI also needs I_MPI_PMI_LIBRARY to name Slurm's libpmi2.so";
    }
  } else if (launch.launcher_kind == LauncherKind::kJsrun) {
    fix = "Load the module of Spectrum MPI";
  }
  return fmt::format(
      "{} started {} tasks, but MPI gives a world of 1, so each would train alone: {} cannot talk "
      "to it. The library is {}. {}",
      name_of(launch.launcher_kind), launch.size, library, origin, fix);
}

std::string explain_mixed_families(const LaunchInfo& launch, std::string_view library,
                                   std::string_view origin) {
  return fmt::format(
      "{} started this job, and needs a library of {}'s family, but the library is {}: {}. {}",
      name_of(launch.launcher_kind),
      launch.launcher_kind == LauncherKind::kHydra ? "MPICH" : "Open MPI", library, origin,
      kHowToMatch);
}

}  // namespace roundel
