#include "launcher/plan/mpi_launcher.hpp"

#include <fmt/format.h>

#include "common/mpi_search.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/installation.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {
namespace {

using Kind = MpiLauncher::Kind;

using Choice = Options::LauncherChoice;

bool has_one_host(const Options& options, const Allocation& allocation) {
  return (options.hosts.empty() ? allocation.nodes.size() : options.hosts.size()) <= 1;
}

MpiLauncher choose_under_slurm(const std::string& srun, const Facts& mpi,
                               const Environment& environment) {
  // Intel MPI finds srun's tasks only through Slurm's own PMI library, which has to be named to it.
  if (value_of(mpi, "mpi").starts_with("Intel") &&
      value_of(environment, "I_MPI_PMI_LIBRARY").empty()) {
    MpiLauncher mpirun = find_mpirun(environment);
    mpirun.note = "using mpirun, since Intel MPI works under srun only with I_MPI_PMI_LIBRARY set";
    return mpirun;
  }
  if (!value_of(environment, "SLURM_MPI_TYPE").empty()) return {Kind::kSrun, srun};
  const std::string plugin = value_of(mpi, "mpi_family") == "mpich" ? "pmi2" : "pmix";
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
    case Kind::kLocal: return LauncherKind::kLocal;
    default: return LauncherKind::kOpenMpi;
  }
}

std::string_view MpiLauncher::name() const {
  if (kind == Kind::kLocal) return "the local launcher";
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
  throw LaunchError(
      fmt::format("{} is not the mpirun of Open MPI, Spectrum MPI, MPICH or Intel MPI: --version "
                  "printed {}. Put one of those first on the PATH, or start your program with this "
                  "mpirun directly. On one host, you can add --no-mpi instead",
                  program, cited(trimmed(version_output))));
}

MpiLauncher find_mpirun(const Environment& environment) {
  const std::vector<std::filesystem::path> mpiruns = find_mpiruns(environment, own_path());
  if (mpiruns.empty()) {
    throw LaunchError(
        fmt::format("there is no mpirun on the PATH. It is needed to start ranks on other hosts, "
                    "and for --mpi, --mpi-args and --binding-args. {}",
                    kHowToGetMpi));
  }
  std::filesystem::path program = mpiruns.front();
  // Open MPI takes the folder above its own for its prefix, and refuses "/". On most systems /bin
  // is a symbolic link, so it is resolved.
  if (program.parent_path() == "/bin")
    program = canonical(program.parent_path()) / program.filename();
  // Hydra looks for its proxy beside the name that it was started by.
  if (canonical(program).extension() == ".hydra") program = canonical(program);
  const Captured answer = capture({program, "--version"}, environment);
  return recognise_mpirun(program, answer.output + answer.errors);
}

MpiLauncher choose_mpi_launcher(const Options& options, const Allocation& allocation,
                                const Environment& environment, bool is_on_this_host) {
  const std::string_view folders = value_of(environment, "PATH");
  const Choice choice = options.launcher_choice;
  const bool is_lsf = allocation.scheduler == Scheduler::kLsf;
  const std::string jsrun = is_lsf ? find_program("jsrun", folders) : "";
  if (choice == Choice::kJsrun) {
    if (!is_lsf)
      throw BadInput(
          "--jsrun works only inside an LSF job; submit one with bsub, or remove the flag");
    if (jsrun.empty())
      throw LaunchError("there is no jsrun on the PATH; load its module, or remove --jsrun");
    return {Kind::kJsrun, jsrun};
  }
  const bool is_in_allocation = allocation.holds(options.hosts);
  if (choice == Choice::kAny && is_in_allocation && !jsrun.empty()) return {Kind::kJsrun, jsrun};
  // These flags hold arguments of mpirun's, which is what horovodrun uses under Slurm.
  if (choice == Choice::kMpirun ||
      (choice == Choice::kAny && (!options.mpi_arguments.empty() || options.binding_arguments))) {
    return find_mpirun(environment);
  }
  const bool is_one_host = has_one_host(options, allocation);
  const auto does_without = [&](const std::function<bool()>& has_mpi) {
    return is_one_host &&
           (choice == Choice::kNoMpi || !has_mpi() || !may_call_mpi(options.command, environment));
  };
  const bool is_slurm = allocation.scheduler == Scheduler::kSlurm && is_in_allocation;
  const std::string srun = is_slurm ? find_program("srun", folders) : "";
  if (!srun.empty()) {
    const Facts mpi = ask_about_mpi(environment);
    if (does_without([&] { return mpi.contains("mpi"); }))
      return {.kind = Kind::kSrun, .program = srun, .plugin = "none", .gives_mpi = false};
    if (choice != Choice::kNoMpi) return choose_under_slurm(srun, mpi, environment);
  } else if (is_on_this_host &&
             does_without([&] { return !find_mpiruns(environment, own_path()).empty(); })) {
    return {.kind = Kind::kLocal, .program = own_path(), .gives_mpi = false};
  }
  if (choice == Choice::kNoMpi)
    throw BadInput("--no-mpi is for a job on this host alone; remove it to use other hosts");
  return find_mpirun(environment);
}

}  // namespace roundel::launcher
