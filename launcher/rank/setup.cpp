#include "launcher/rank/setup.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/loopback.hpp"
#include "common/mpi_search.hpp"
#include "common/text.hpp"
#include "common/topology.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/worker.hpp"

namespace roundel::launcher {
namespace {

bool is_among(const Core& core, const Cpus& cpus) {
  return std::ranges::binary_search(cpus, core.cpus.front());
}

std::vector<Core> on_sockets_of(std::span<const PciGpu> gpus, std::vector<Core> cores) {
  std::erase_if(cores, [gpus](const Core& core) {
    return std::ranges::none_of(gpus,
                                [&](const PciGpu& gpu) { return is_among(core, gpu.socket_cpus); });
  });
  return cores;
}

/// Divides `cores` equally among `ranks`, and returns each rank's, in the order of local ranks.
/// They are all empty if there are more ranks than cores. `gpus` has each rank's GPU, or is empty.
/// A rank gets cores of its GPU's NUMA node first, and of that socket next. If `is_whole_host`,
/// sockets with no rank's GPU are left to other jobs; otherwise `cores` have been set aside for
/// this job, and all of them are used.
std::vector<std::vector<Core>> share_cores(std::vector<Core> cores, std::size_t ranks,
                                           std::span<const PciGpu> gpus, bool is_whole_host) {
  std::vector<std::vector<Core>> shares(ranks);
  if (ranks > cores.size()) return shares;
  if (std::vector<Core> near = on_sockets_of(gpus, cores); is_whole_host && near.size() >= ranks) {
    cores = std::move(near);
  }
  const std::size_t total = cores.size();
  const auto lack = [&](std::size_t rank) {
    return (rank + 1) * total / ranks - rank * total / ranks - shares[rank].size();
  };
  // Moves the first `count` of the cores that are still free to the rank.
  const auto give = [&](std::size_t rank, std::size_t count) {
    const auto end = cores.begin() + static_cast<std::ptrdiff_t>(count);
    shares[rank].insert(shares[rank].end(), cores.begin(), end);
    cores.erase(cores.begin(), end);
  };

  for (Cpus PciGpu::*const nearby : {&PciGpu::local_cpus, &PciGpu::socket_cpus}) {
    for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
      if (lack(rank) == 0) continue;
      const Cpus& wanted = gpus[rank].*nearby;
      const auto far = std::stable_partition(
          cores.begin(), cores.end(), [&](const Core& core) { return is_among(core, wanted); });
      // The nearby cores are split evenly with the later ranks whose GPUs are near the same cores.
      std::size_t sharers = 0;
      for (std::size_t other = rank; other < ranks; ++other) {
        sharers += gpus[other].*nearby == wanted && lack(other) > 0 ? 1 : 0;
      }
      const auto available = static_cast<std::size_t>(far - cores.begin());
      give(rank, std::min(lack(rank), (available + sharers - 1) / sharers));
    }
  }
  for (std::size_t rank = 0; rank < ranks; ++rank) give(rank, lack(rank));
  return shares;
}

/// The cores of one local rank, or none if it is not to be pinned.
std::vector<Core> cores_for(std::size_t rank, std::size_t ranks, const Resources& resources,
                            const Environment& environment) {
  std::vector<PciGpu> gpus = locate_visible_gpus(environment, resources.usable_gpus);
  // A sweep's worker takes the cores of all the ranks of a trial, and has a GPU for each.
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

/// Counts the cores that all the ranks of the host may use together.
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
  for (const int index : wanted) {
    if (static_cast<std::size_t>(index) >= visible.size()) {
      throw BadInput(
          fmt::format("--gpus asks for GPU {}, but {} has only {} visible. They are numbered from "
                      "0, within CUDA_VISIBLE_DEVICES",
                      index, own_host_name(), visible.size()));
    }
    chosen.push_back(visible[index]);
  }
  return fmt::format("{}", fmt::join(chosen, ","));
}

RankSetup plan_rank_setup(const Start& start, LaunchInfo launch, const Resources& resources,
                          Environment environment) {
  environment.erase(ConnectInfo::kVariable);
  for (const std::string& name : start.unset) environment.erase(name);
  for (const auto& [name, value] : start.variables) environment[name] = value;
  if (!start.preload.empty() && value_of(environment, "LD_PRELOAD").starts_with(start.preload) &&
      environment["LD_PRELOAD"].erase(0, start.preload.size()).empty()) {
    environment.erase("LD_PRELOAD");
  }
  for (const auto& [name, value] : loopback_variables(launch, environment))
    environment[name] = value;

  const auto set_both = [&](const char* torchs, const char* open_mpis, int value) {
    environment[torchs] = environment[open_mpis] = std::to_string(value);
  };
  set_both("RANK", "OMPI_COMM_WORLD_RANK", launch.rank);
  set_both("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", launch.size);
  set_both("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", launch.local_rank);
  set_both("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", launch.local_size);
  environment.try_emplace("PYTHONUNBUFFERED", "1");
  launch.rendezvous = start.rendezvous;
  environment[kLaunchRecordVariable] = launch.record();
  for (const auto& [name, value] : variables_against_mpi(launch)) environment[name] = value;

  if (!start.gpus.empty()) {
    // Number the GPUs as nvidia-smi does.
    if (!environment.contains("CUDA_VISIBLE_DEVICES")) {
      environment.try_emplace("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    }
    environment["CUDA_VISIBLE_DEVICES"] = select_gpus(start.gpus, resources.gpus);
  }

  const int ranks = std::max(launch.local_size, launch.local_rank + 1);
  const int cores = count_usable_cores(start, resources, ranks);
  std::vector<Core> own;
  if (start.shares_cores) own = cores_for(launch.local_rank, ranks, resources, environment);
  if (trimmed(value_of(environment, "OMP_NUM_THREADS")).empty()) {
    const int threads =
        own.empty() ? cores / ranks : std::min(cores / ranks, static_cast<int>(own.size()));
    environment["OMP_NUM_THREADS"] = std::to_string(std::max(threads, 1));
  }
  // Open MPI was given a slot for each rank, so it cannot tell that the cores are oversubscribed,
  // and would busy-wait.
  if (ranks > cores) environment.try_emplace("OMPI_MCA_mpi_yield_when_idle", "1");
  return {cpus_of(own), std::move(environment)};
}

}  // namespace roundel::launcher
