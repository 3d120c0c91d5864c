// The checks in init() for ways of launching a job that waste the hardware, each with its fix.
#pragma once

#include "common/launch_info.hpp"

namespace roundel {

/// The launcher that started a rank, and the CPUs and GPUs that the rank sees. A plain value.
struct RankResources {
  LaunchInfo launch;
  int local_size = 1;
  int gpus = 0;
  int threads = 1;  // the rank's compute threads
  int own_cpus = 1;
  int own_cores = 1;
  int host_cpus = 1;  // the host's CPUs that the job may use
  int host_cores = 1;
  int installed_cores = 1;
  int lsf_cores = 0;  // the cores that LSF has allotted on each compute host

  /// Inspects this process. `threads` is the framework's thread count, or 0 to take OpenMP's.
  static RankResources of_this_process(const Environment& environment, int local_size, int threads);
};

/// Warnings about the launch, keyed by the kind of problem. They name no host, so that those of
/// similar hosts merge into one.
using Findings = std::map<std::string, std::string, std::less<>>;

/// Looks for idle GPUs, ranks pinned to a single core, and more compute threads than CPUs.
Findings examine(const RankResources& resources);

}  // namespace roundel
