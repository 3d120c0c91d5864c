#include "launcher/rank/setting.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/slot.hpp"
#include "launcher/rank/pinning.hpp"

namespace roundel::launcher {
namespace {

/// Empty if the rank is not to be pinned.
std::vector<Core> cores_for(std::size_t rank, std::size_t ranks, const Resources& resources,
                            const Environment& environment) {
  std::vector<PciGpu> gpus = locate_visible_gpus(environment, resources.usable_gpus);
  // A sweep's slot stands for all the ranks of its trials, and has a GPU for each.
  std::size_t width = number_in(environment, kTrialRanksVariable).value_or(1);
  if (ranks * width <= gpus.size()) {
    gpus.resize(ranks * width);
  } else {
    gpus.clear();  // ranks that outnumber the GPUs work mostly on the CPU
    width = 1;
  }
  const auto shares = share_cores(resources.cores, ranks * width, gpus, resources.is_whole_host);
  std::vector<Core> cores;
  for (const auto& share : std::span(shares).subspan(rank * width, width)) {
    cores.insert(cores.end(), share.begin(), share.end());
  }
  return cores;
}

Cpus cpus_of(std::span<const Core> cores) {
  Cpus cpus;
  for (const Core& core : cores) cpus.insert(cpus.end(), core.cpus.begin(), core.cpus.end());
  std::sort(cpus.begin(), cpus.end());
  return cpus;
}

/// For all the ranks of the host together.
int count_usable_cores(const Start& start, const Resources& resources, int ranks) {
  const auto own = static_cast<int>(resources.cores.size());
  int cores = start.shares_cores ? own : std::min(own * ranks, resources.host_cores);
  // A scheduler that does not confine its jobs still expects them to keep to their share.
  if (start.allotted_cpus > 0 && resources.is_whole_host) {
    cores = std::min(cores, start.allotted_cpus);
  }
  return std::min(cores, resources.quota.value_or(cores));
}

}  // namespace

std::string select_gpus(const std::vector<int>& wanted, const Words& visible) {
  if (visible.empty()) return fmt::format("{}", fmt::join(wanted, ","));
  Words chosen;
  for (const int place : wanted) {
    if (static_cast<std::size_t>(place) >= visible.size()) {
      throw BadInput(fmt::format("--gpus has {}, but counts the visible GPUs from 0, and {} has {}",
                                 place, own_host_name(), visible.size()));
    }
    chosen.push_back(visible[place]);
  }
  return fmt::format("{}", fmt::join(chosen, ","));
}

RankSetting settle_rank(const Start& start, const Origin& origin, const Resources& resources,
                        Environment environment) {
  environment.erase(Invitation::kVariable);
  for (const std::string& name : start.unset) environment.erase(name);
  for (const auto& [name, value] : start.variables) environment[name] = value;

  const auto set_both = [&](const char* torchs, const char* open_mpis, int value) {
    environment[torchs] = environment[open_mpis] = std::to_string(value);
  };
  set_both("RANK", "OMPI_COMM_WORLD_RANK", origin.rank);
  set_both("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", origin.size);
  set_both("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", origin.local_rank);
  set_both("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", origin.local_size);
  environment.try_emplace("PYTHONUNBUFFERED", "1");

  if (!start.gpus.empty()) {
    // The order in which nvidia-smi lists them.
    if (!environment.contains("CUDA_VISIBLE_DEVICES")) {
      environment.try_emplace("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    }
    environment["CUDA_VISIBLE_DEVICES"] = select_gpus(start.gpus, resources.gpus);
  }

  const int ranks = std::max(origin.local_size, origin.local_rank + 1);
  const int cores = count_usable_cores(start, resources, ranks);
  std::vector<Core> own;
  if (start.shares_cores) own = cores_for(origin.local_rank, ranks, resources, environment);
  if (trimmed(value_of(environment, "OMP_NUM_THREADS")).empty()) {
    const int threads =
        own.empty() ? cores / ranks : std::min(cores / ranks, static_cast<int>(own.size()));
    environment["OMP_NUM_THREADS"] = std::to_string(std::max(threads, 1));
  }
  // Open MPI has been told of a slot for each rank, and would spin.
  if (ranks > cores) environment.try_emplace("OMPI_MCA_mpi_yield_when_idle", "1");
  return {cpus_of(own), std::move(environment)};
}

}  // namespace roundel::launcher
