// What one rank starts with: its cores and its variables. Pure functions.
#pragma once

#include "common/gpus.hpp"
#include "common/launch_info.hpp"
#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// What a supervisor finds on its host. A plain value.
struct Resources {
  std::vector<Core> cores;    // that the MPI launcher lets this process use
  int host_cores = 1;         // that the job may use
  bool is_whole_host = true;  // whether `cores` are all that the host has
  std::optional<int> quota;
  Words gpus;  // as find_gpus() gives them
  std::vector<UsableGpu> usable_gpus;
};

/// The CPUs and the environment with which a rank starts. A plain value.
struct RankSetup {
  Cpus cpus;  // empty if the rank is not to be pinned
  Environment environment;
};

/// Works out one rank's setup. Ranks get equal shares of whole cores, near their GPUs, unless there
/// are too few cores.
RankSetup plan_rank_setup(const Start& start, LaunchInfo launch, const Resources& resources,
                          Environment environment);

/// The value of CUDA_VISIBLE_DEVICES that selects the indices `wanted` from `visible`. If no GPU is
/// known, the indices are used as they are. Throws BadInput.
std::string select_gpus(const std::vector<int>& wanted, const Words& visible);

}  // namespace roundel::launcher
