#include "launcher/plan/job_environment.hpp"

#include <fmt/format.h>

#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

void refuse_nesting(const LaunchInfo& launch) {
  // One task of srun's is how people get a shell on a compute node.
  const bool is_rank =
      launch.launcher_kind == LauncherKind::kSrun || launch.launcher_kind == LauncherKind::kTorchrun
          ? launch.size > 1 || launch.is_roundel_run
          : launch.is_roundel_run ||
                (launch.offers_mpi() && launch.launcher_kind != LauncherKind::kOtherPmi);
  if (!is_rank) return;
  throw BadInput(fmt::format(
      "this process is already a task of {0}, and each task would start a whole job of its own. "
      "Start your program with either {0} or this command, but not one inside the other",
      launch.is_roundel_run ? "`roundel run`" : name_of(launch.launcher_kind)));
}

}  // namespace

Environment job_environment(Environment own, const Options& options) {
  const LaunchInfo launch = LaunchInfo::of(own);
  refuse_nesting(launch);
  const bool is_in_job_step = launch.offers_mpi() || launch.launcher_kind == LauncherKind::kSrun;
  std::erase_if(own, [is_in_job_step](const auto& variable) {
    const std::string& name = variable.first;
    const bool is_pmi =
        name.starts_with("PMI_") || (name.starts_with("PMIX_") && !name.starts_with("PMIX_MCA_"));
    return name.starts_with("_ROUNDEL_") || name == "TORCHELASTIC_RUN_ID" ||
           (is_pmi && is_in_job_step);
  });
  // PBS sets this by itself, to all the CPUs of the host.
  if (own.contains("PBS_NODEFILE") && value_of(own, "OMP_NUM_THREADS") == value_of(own, "NCPUS")) {
    own.erase("OMP_NUM_THREADS");
  }
  for (const auto& [name, value] : options.variables) own[name] = value;
  return own;
}

Start start_for(const Options& options, const MpiLauncher& mpi_launcher, const Environment& job,
                Terminals terminals) {
  Start start;
  start.command = options.command;
  start.gpus = options.gpus;
  start.shares_cores = !options.binding_arguments;
  start.grace_seconds = options.grace_seconds;
  start.errors_go_to_terminal = terminals.errors;
  for (const char* name : {
           "PATH",         // mpirun may put its own folder, and so another Python, first
           "MASTER_ADDR",  // the user's values win over the launcher's
           "MASTER_PORT",
           "SLURM_CPUS_PER_TASK",  // scripts read it, but it is hidden from srun
       }) {
    if (!value_of(job, name).empty()) start.variables[name] = value_of(job, name);
  }
  if (!mpi_launcher.gives_mpi) start.rendezvous = random_token();
  // A rank's standard output is always a terminal, but a pager there could get no keystrokes.
  start.variables["PAGER"] = start.variables["GIT_PAGER"] = "cat";
  if (!terminals.output) start.variables["TERM"] = "dumb";
  for (const char* name : {"OMP_NUM_THREADS", "OMP_PLACES"}) {
    if (mpi_launcher.launcher_kind() == LauncherKind::kJsrun && !job.contains(name))
      start.unset.emplace_back(name);
  }
  return start;
}

}  // namespace roundel::launcher
