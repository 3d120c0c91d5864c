#include "launcher/rank/setting.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "launcher/errors.hpp"
#include "runtime/host/text.hpp"

namespace roundel::launcher {
namespace {

Cpus share_of(const std::vector<Core>& cores, std::size_t place, std::size_t ranks) {
  Cpus cpus;
  if (ranks > cores.size()) return cpus;
  for (std::size_t at = place * cores.size() / ranks; at < (place + 1) * cores.size() / ranks;
       ++at) {
    cpus.insert(cpus.end(), cores[at].cpus.begin(), cores[at].cpus.end());
  }
  std::sort(cpus.begin(), cpus.end());
  return cpus;
}

/// For all the ranks of the host together.
int count_usable_cores(const Start& start, const Resources& resources, int ranks) {
  const auto own = static_cast<int>(resources.cores.size());
  int cores = start.shares_cores ? own : std::min(own * ranks, resources.host_cores);
  int cpus = 0;
  for (const Core& core : resources.cores) cpus += static_cast<int>(core.cpus.size());
  // A scheduler that does not confine its jobs still expects them to keep to their share.
  if (start.allotted_cpus > 0 && cpus == resources.online_cpus) {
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

  const int ranks = std::max(origin.local_size, 1);
  const int cores = count_usable_cores(start, resources, ranks);
  if (trimmed(value_of(environment, "OMP_NUM_THREADS")).empty()) {
    environment["OMP_NUM_THREADS"] = std::to_string(std::max(cores / ranks, 1));
  }
  // Open MPI has been told of a slot for each rank, and would spin.
  if (ranks > cores) environment.try_emplace("OMPI_MCA_mpi_yield_when_idle", "1");
  return {start.shares_cores ? share_of(resources.cores, origin.local_rank, ranks) : Cpus(),
          std::move(environment)};
}

}  // namespace roundel::launcher
