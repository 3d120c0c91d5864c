// What one rank starts with: its cores and its variables. Pure functions.
#pragma once

#include "common/gpus.hpp"
#include "common/origin.hpp"
#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// What a supervisor finds on its host. A plain value.
struct Resources {
  std::vector<Core> cores;    // that the driver has left it
  int host_cores = 1;         // that the job may use
  bool is_whole_host = true;  // whether `cores` are all that the host has
  std::optional<int> quota;
  Words gpus;  // as find_gpus() gives them
  std::vector<UsableGpu> usable_gpus;
};

/// A plain value.
struct RankSetting {
  Cpus cpus;  // empty to leave it where it is
  Environment environment;
};

/// Ranks get equal shares of whole cores, near their GPUs, unless there are too few cores.
RankSetting settle_rank(const Start& start, const Origin& origin, const Resources& resources,
                        Environment environment);

/// CUDA_VISIBLE_DEVICES for the places `wanted` among `visible`. Throws BadInput. Where no GPU is
/// known, the places are taken as they are.
std::string select_gpus(const std::vector<int>& wanted, const Words& visible);

}  // namespace roundel::launcher
