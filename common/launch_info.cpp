#include "common/launch_info.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <sstream>

#include "common/text.hpp"

namespace roundel {
namespace {

/// The names of the variables that one launcher sets.
struct LauncherVariables {
  LauncherKind launcher_kind;
  std::string_view name;
  std::string_view mark;  // set by this launcher, and by none that could run inside it
  std::string_view rank;
  std::string_view size;
  std::string_view local_rank;
  std::string_view local_size;
};

// Innermost first. jsrun sets Open MPI's variables too, and mpirun starts its daemons with srun.
constexpr std::array<LauncherVariables, 12> kLaunchers{{
    {LauncherKind::kTorchrun, "torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK",
     "LOCAL_WORLD_SIZE"},
    {LauncherKind::kLocal, "`roundel run`", kLauncherKindVariable, "RANK", "WORLD_SIZE",
     "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {LauncherKind::kJsrun, "jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_RANK",
     "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"},
    {LauncherKind::kOpenMpi, "Open MPI's mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {LauncherKind::kHydra, "Hydra's mpirun", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE",
     "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {LauncherKind::kPals, "Cray's mpiexec", "PALS_RANKID", "PALS_RANKID", "PMI_SIZE",
     "PALS_LOCAL_RANKID", "PMI_LOCAL_SIZE"},
    {LauncherKind::kFlux, "Flux", "FLUX_TASK_RANK", "FLUX_TASK_RANK", "FLUX_JOB_SIZE",
     "FLUX_TASK_LOCAL_ID", ""},
    {LauncherKind::kSrun, "srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID", ""},
    {LauncherKind::kOtherPmi, "the launcher", "PMIX_RANK", "PMIX_RANK", "", "", ""},
    {LauncherKind::kOtherPmi, "the launcher", "PMI_RANK", "PMI_RANK", "PMI_SIZE", "", ""},
    {LauncherKind::kOtherPmi, "the launcher", "PMI_ID", "PMI_ID", "PMI_SIZE", "", ""},
    {LauncherKind::kManual, "WORLD_SIZE", "WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK",
     "LOCAL_WORLD_SIZE"},
}};

bool has_started_us(const LauncherVariables& launcher, const Environment& environment) {
  if (!environment.contains(launcher.mark)) return false;
  if (launcher.launcher_kind == LauncherKind::kManual) return environment.contains(launcher.rank);
  // A command that is typed into the shell of `srun --pty` is not one of the job step's tasks.
  if (launcher.launcher_kind == LauncherKind::kSrun && environment.contains("SLURM_PTY_PORT") &&
      !environment.contains(kLauncherKindVariable)) {
    return false;
  }
  const std::optional<int> used = number_in(environment, kLauncherKindVariable);
  return !used || *used == static_cast<int>(launcher.launcher_kind) ||
         launcher.launcher_kind == LauncherKind::kTorchrun;
}

int slurm_local_size(const Environment& environment) {
  constexpr std::size_t kMostNodes = 1 << 20;
  const auto counts =
      parse_slurm_counts(value_of(environment, "SLURM_STEP_TASKS_PER_NODE"), kMostNodes);
  const auto node = static_cast<std::size_t>(number_in(environment, "SLURM_NODEID").value_or(0));
  return counts && node < counts->size() ? (*counts)[node] : 0;
}

/// Scripts overwrite RANK, WORLD_SIZE and MASTER_PORT, so torchrun's other variables come first.
void correct_for_torchrun(LaunchInfo& launch, const Environment& environment) {
  const int hosts = number_in(environment, "GROUP_WORLD_SIZE").value_or(0);
  if (hosts > 1 && launch.size <= std::max(launch.local_size, 1))
    launch.size = std::max(launch.local_size, 1) * hosts;
  if (hosts != 1) return;
  launch.rank = launch.local_rank = number_in(environment, "ROLE_RANK").value_or(launch.rank);
  launch.size = launch.local_size = number_in(environment, "ROLE_WORLD_SIZE").value_or(launch.size);
  // It is FOLDER/RANK/error.json, with a new folder for each attempt. --log-dir /dev/null has none.
  const std::filesystem::path file = value_of(environment, "TORCHELASTIC_ERROR_FILE");
  launch.rendezvous = file.empty() ? fmt::format("torchrun {}", getppid())
                                   : file.parent_path().parent_path().native();
}

/// The inverse of LaunchInfo::record().
std::optional<LaunchInfo> read_record(const Environment& environment) {
  std::istringstream words{std::string(value_of(environment, kLaunchRecordVariable))};
  LaunchInfo launch{.is_roundel_run = true};
  int kind = 0;
  if (!(words >> kind >> launch.rank >> launch.size >> launch.local_rank >> launch.local_size))
    return std::nullopt;
  launch.launcher_kind = static_cast<LauncherKind>(kind);
  words >> launch.rendezvous;
  return launch;
}

}  // namespace

std::string_view name_of(LauncherKind launcher_kind) {
  const auto* launcher = std::find_if(
      kLaunchers.begin(), kLaunchers.end(),
      [&](const LauncherVariables& one) { return one.launcher_kind == launcher_kind; });
  return launcher == kLaunchers.end() ? "no launcher" : launcher->name;
}

LaunchInfo LaunchInfo::of(const Environment& environment) {
  const auto* launcher =
      std::find_if(kLaunchers.begin(), kLaunchers.end(),
                   [&](const LauncherVariables& one) { return has_started_us(one, environment); });
  const bool is_torchrun =
      launcher != kLaunchers.end() && launcher->launcher_kind == LauncherKind::kTorchrun;
  if (std::optional<LaunchInfo> recorded = read_record(environment); recorded && !is_torchrun)
    return std::move(*recorded);
  if (launcher == kLaunchers.end()) return {};
  const auto read = [&](std::string_view name) { return number_in(environment, name).value_or(0); };
  LaunchInfo launch{.launcher_kind = launcher->launcher_kind,
                    .is_roundel_run = environment.contains(kLauncherKindVariable),
                    // Hydra puts the rank in PMI_ID when it talks over a port.
                    .rank = number_in(environment, launcher->rank).value_or(read("PMI_ID")),
                    .size = read(launcher->size),
                    .local_rank = read(launcher->local_rank),
                    .local_size = launcher->launcher_kind == LauncherKind::kSrun
                                      ? slurm_local_size(environment)
                                      : read(launcher->local_size)};
  if (is_torchrun) correct_for_torchrun(launch, environment);
  return launch;
}

std::string LaunchInfo::record() const {
  return fmt::format("{} {} {} {} {} {}", static_cast<int>(launcher_kind), rank, size, local_rank,
                     local_size, rendezvous);
}

bool LaunchInfo::offers_mpi() const {
  if (!rendezvous.empty()) return false;
  switch (launcher_kind) {
    case LauncherKind::kNone:
    case LauncherKind::kLocal:
    case LauncherKind::kTorchrun:
    case LauncherKind::kManual: return false;
    // Open MPI 4 aborts in a job step that has no PMI, and a single task needs none.
    case LauncherKind::kSrun: return size != 1;
    default: return true;
  }
}

std::optional<std::vector<int>> parse_slurm_counts(std::string_view text, std::size_t most) {
  std::vector<int> counts;
  for (std::string_view run : split(text, ',')) {
    std::optional<int> repeats = 1;
    if (const std::size_t open = run.find("(x"); open != std::string_view::npos) {
      if (!run.ends_with(')')) return {};
      repeats = whole_number(run.substr(open + 2, run.size() - open - 3));
      run = run.substr(0, open);
    }
    const std::optional<int> count = whole_number(run);
    if (!count || !repeats || counts.size() + static_cast<std::size_t>(*repeats) > most) return {};
    counts.insert(counts.end(), static_cast<std::size_t>(*repeats), *count);
  }
  return counts;
}

}  // namespace roundel
