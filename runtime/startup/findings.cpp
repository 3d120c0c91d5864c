#include "runtime/startup/findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>

#include "common/gpus.hpp"
#include "common/text.hpp"
#include "common/topology.hpp"

namespace roundel {
namespace {

/// A jsrun command with one resource set for the whole host, so that every rank sees every GPU.
std::string jsrun_line(const RankResources& resources, int ranks) {
  const std::string sets = fmt::format("jsrun -r1 -a{} -g{}", ranks, resources.gpus);
  if (resources.lsf_cores < ranks) return sets + " -cALL_CPUS -brs";
  return fmt::format("{} -c{} -bpacked:{}", sets, resources.lsf_cores, resources.lsf_cores / ranks);
}

std::string fix_for_idle_gpus(const RankResources& resources) {
  if (resources.launch.is_roundel_run) {
    return "Leave out -np and the slot counts to use them all, or choose some with --gpus";
  }
  switch (resources.launch.launcher_kind) {
    case LauncherKind::kJsrun:
      return fmt::format("jsrun's -a is the ranks in a resource set, so use `{}`, or `roundel run`",
                         jsrun_line(resources, resources.gpus));
    case LauncherKind::kSrun:
      return fmt::format("Use `srun --ntasks-per-node={0} --gpus-per-node={0}`, or `roundel run`",
                         resources.gpus);
    default:
      return "Start the job with `roundel run`, which starts one rank for each GPU, or list the "
             "GPUs that the job should use in CUDA_VISIBLE_DEVICES";
  }
}

std::string find_idle_gpus(const RankResources& resources) {
  if (resources.gpus <= resources.local_size) return {};
  return fmt::format(
      "the host has {} GPUs but only {}{}. {}", resources.gpus,
      counted(resources.local_size, "rank"),
      resources.local_size == 1 ? ", so local_rank() is always 0 and one GPU is used" : "",
      fix_for_idle_gpus(resources));
}

std::string find_pinning(const RankResources& resources) {
  // Slurm's default of one CPU for each task confines the whole job, and not only the rank.
  const bool is_slurm = resources.launch.launcher_kind == LauncherKind::kSrun;
  const int cores = is_slurm ? resources.installed_cores : resources.host_cores;
  const int share = cores / resources.local_size;
  if (resources.own_cores > 1 || share < 2 || !(is_slurm || resources.launch.offers_mpi()))
    return {};
  std::string fix;
  if (is_slurm) {
    fix = fmt::format(
        "Ask for more with --cpus-per-task (up to {}), and pass it to both sbatch and srun", share);
  } else if (resources.launch.is_roundel_run) {
    return {};  // roundel run has already shared out every core that it was given
  } else if (resources.launch.launcher_kind == LauncherKind::kJsrun) {
    fix = fmt::format("Use `{}`, or `roundel run`",
                      jsrun_line(resources, std::max(resources.local_size, resources.gpus)));
  } else {
    fix = fmt::format(
        "Start the job with `roundel run`, or with `mpirun --bind-to none` and OMP_NUM_THREADS={}",
        share);
  }
  return fmt::format(
      "each rank is pinned to one core of the host's {}, which its compute threads and data "
      "loaders must share. {}",
      cores, fix);
}

std::string find_crowded_threads(const RankResources& resources) {
  const int cpus = std::min(resources.own_cpus * resources.local_size, resources.host_cpus);
  const std::int64_t threads = std::int64_t{resources.threads} * resources.local_size;
  if (resources.threads == 1 || threads < std::max(2 * cpus, cpus + 3)) return {};
  const int share =
      std::max(1, std::min({resources.own_cores, resources.host_cores / resources.local_size,
                            resources.host_cpus / resources.local_size}));
  return fmt::format(
      "{} compute threads ({} with {}) share {}, and will wait for each other. Set "
      "OMP_NUM_THREADS={}, which `roundel run` does if it is unset",
      threads, counted(resources.local_size, "rank"), resources.threads, counted(cpus, "CPU"),
      share);
}

}  // namespace

RankResources RankResources::of_this_process(const Environment& environment, int local_size,
                                             int threads) {
  const auto size = [](const auto& things) { return static_cast<int>(things.size()); };
  const Topology topology = Topology::load();
  const Cpus own = roundel::own_cpus();
  const Cpus permitted = permitted_cpus();
  if (threads == 0) {
    // OMP_NUM_THREADS may list a count for each level of nesting.
    const std::string_view outer = split(value_of(environment, "OMP_NUM_THREADS"), ',').front();
    threads = whole_number(trimmed(outer)).value_or(size(own));
  }
  const std::vector<std::string_view> lsf = words_of(value_of(environment, "LSB_MCPU_HOSTS"));
  return {.launch = LaunchInfo::of(environment),
          .local_size = local_size,
          .gpus = size(visible_gpus(environment, count_gpu_devices())),
          .threads = threads,
          .own_cpus = size(own),
          .own_cores = size(topology.cores_of(own)),
          .host_cpus = std::min(size(permitted), cpu_quota().value_or(size(permitted))),
          .host_cores = size(topology.cores_of(permitted)),
          .installed_cores = size(topology.cores),
          .lsf_cores = lsf.empty() ? 0 : whole_number(lsf.back()).value_or(0)};
}

Findings examine(const RankResources& resources) {
  Findings findings{{"gpus", find_idle_gpus(resources)},
                    {"pinning", find_pinning(resources)},
                    {"threads", find_crowded_threads(resources)}};
  std::erase_if(findings, [](const auto& finding) { return finding.second.empty(); });
  return findings;
}

}  // namespace roundel
