#include "launcher/plan/mpi_launcher.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {
namespace {

using Kind = MpiLauncher::Kind;

bool suits_the_build(const MpiLauncher& mpirun) {
  return (mpirun.launcher_kind() == LauncherKind::kHydra) == is_built_with_mpich();
}

MpiLauncher ask_mpirun(const std::string& program, const Environment& environment) {
  const Captured answer = capture({program, "--version"}, environment);
  return recognise_mpirun(program, answer.output + answer.errors);
}

/// Intel MPI finds srun's tasks only through Slurm's own PMI library, which has to be named to it.
std::optional<MpiLauncher> intel_mpirun_in_place_of_srun(const Environment& environment) {
  if (!is_built_with_mpich() || !value_of(environment, "I_MPI_PMI_LIBRARY").empty()) return {};
  try {
    MpiLauncher mpirun = find_mpirun(environment);
    mpirun.note = "using mpirun, since Intel MPI works under srun only with I_MPI_PMI_LIBRARY set";
    if (mpirun.kind == Kind::kIntel) return mpirun;
  } catch (const LaunchError&) {
    // Some sites, such as Cray's, have only srun.
  }
  return {};
}

MpiLauncher choose_under_slurm(const std::string& srun, const Environment& environment) {
  if (std::optional<MpiLauncher> mpirun = intel_mpirun_in_place_of_srun(environment))
    return *mpirun;
  if (!value_of(environment, "SLURM_MPI_TYPE").empty()) return {Kind::kSrun, srun};
  const std::string plugin = is_built_with_mpich() ? "pmi2" : "pmix";
  const Captured list = capture({srun, "--mpi=list"}, environment);
  if (list.status != 0 || (list.output + list.errors).find(plugin) != std::string::npos) {
    return {.kind = Kind::kSrun, .program = srun, .plugin = plugin};
  }
  MpiLauncher mpirun = find_mpirun(environment);
  mpirun.note = fmt::format("using mpirun, since this srun lacks --mpi={}", plugin);
  return mpirun;
}

}  // namespace

LauncherKind MpiLauncher::launcher_kind() const {
  switch (kind) {
    case Kind::kMpich:
    case Kind::kIntel: return LauncherKind::kHydra;
    case Kind::kSrun: return LauncherKind::kSrun;
    case Kind::kJsrun: return LauncherKind::kJsrun;
    default: return LauncherKind::kOpenMpi;
  }
}

std::string_view MpiLauncher::name() const {
  return kind == Kind::kSrun ? "srun" : kind == Kind::kJsrun ? "jsrun" : "mpirun";
}

MpiLauncher recognise_mpirun(std::string program, std::string_view version_output) {
  const auto has = [&](std::string_view mark) {
    return version_output.find(mark) != std::string_view::npos;
  };
  const auto after = [&](std::string_view mark) {
    if (!has(mark)) return std::string_view();
    const auto words = words_of(version_output.substr(version_output.find(mark) + mark.size()));
    return words.empty() ? std::string_view() : words[0];
  };
  const auto known = [&](Kind kind, std::string_view name, std::string_view version) {
    return MpiLauncher{kind, std::move(program), fmt::format("{} {}", name, version)};
  };
  if (has("Spectrum MPI")) return known(Kind::kSpectrum, "Spectrum MPI", after("MPI)"));
  if (has("Intel(R) MPI")) return known(Kind::kIntel, "Intel MPI", after("Version"));
  if (has("HYDRA") || has("MPICH")) return known(Kind::kMpich, "MPICH", after("Version:"));
  if (has("(Open MPI)") || has("(OpenRTE)")) {
    const std::string_view version = after(has("(OpenRTE)") ? "(OpenRTE)" : "(Open MPI)");
    const bool is_old = whole_number(split(version, '.').front()).value_or(0) < 5;
    return known(is_old ? Kind::kOpenMpi4 : Kind::kOpenMpi5, "Open MPI", version);
  }
  throw LaunchError(fmt::format(
      "{} is not the mpirun of Open MPI, Spectrum MPI, MPICH or Intel MPI: --version printed {}. "
      "Put one of those first on the PATH, or start the ranks with it yourself",
      program, cited(trimmed(version_output))));
}

MpiLauncher find_mpirun(const Environment& environment) {
  const std::string folders =
      fmt::format("{}:{}", value_of(environment, "PATH"), own_path().parent_path().native());
  std::string program = find_program("mpirun", folders);
  if (program.empty()) program = find_program("mpiexec", folders);
  if (program.empty()) {
    throw LaunchError(
        fmt::format("there is no mpirun on the PATH. Load the module of the MPI that Roundel "
                    "was built with, or install it (Debian: {}; conda-forge: {})",
                    is_built_with_mpich() ? "mpich" : "openmpi-bin",
                    is_built_with_mpich() ? "mpich" : "openmpi"));
  }
  // Open MPI takes the folder above its own for its prefix, and refuses "/". On most systems /bin
  // is a symbolic link, so it is resolved.
  if (const std::filesystem::path path(program); path.parent_path() == "/bin") {
    program = std::filesystem::canonical(path.parent_path()) / path.filename();
  }
  MpiLauncher first = ask_mpirun(program, environment);
  if (suits_the_build(first)) return first;
  // Debian installs both families side by side.
  const std::string sibling =
      find_program(is_built_with_mpich() ? "mpirun.mpich" : "mpirun.openmpi",
                   std::filesystem::path(program).parent_path().native());
  if (!sibling.empty()) return ask_mpirun(sibling, environment);
  first.note = fmt::format(
      "{} is {}'s, but Roundel was built with {}, so init() will fail. Put that MPI first on the "
      "PATH. {}",
      program, first.version, is_built_with_mpich() ? "MPICH" : "Open MPI", kHowToRebuild);
  return first;
}

MpiLauncher choose_mpi_launcher(const Options& options, const Allocation& allocation,
                                const Environment& environment) {
  const std::string_view folders = value_of(environment, "PATH");
  const bool is_lsf = allocation.scheduler == Scheduler::kLsf;
  const std::string jsrun = is_lsf ? find_program("jsrun", folders) : "";
  if (options.launcher_choice == Options::LauncherChoice::kJsrun) {
    if (!is_lsf) throw BadInput("--jsrun works only inside an LSF job, and this is none");
    if (jsrun.empty()) throw LaunchError("there is no jsrun on the PATH");
    return {Kind::kJsrun, jsrun};
  }
  if (options.launcher_choice == Options::LauncherChoice::kAny && allocation.holds(options.hosts)) {
    if (!jsrun.empty()) return {Kind::kJsrun, jsrun};
    // These flags hold arguments of mpirun's, which is what horovodrun uses under Slurm.
    if (allocation.scheduler == Scheduler::kSlurm && options.mpi_arguments.empty() &&
        !options.binding_arguments) {
      const std::string srun = find_program("srun", folders);
      if (!srun.empty()) return choose_under_slurm(srun, environment);
    }
  }
  return find_mpirun(environment);
}

}  // namespace roundel::launcher
