// Ways of starting a job that waste the hardware, each with its fix.
#pragma once

#include "common/origin.hpp"

namespace roundel {

/// What one rank sees of its host. A plain value.
struct Situation {
  Origin origin;
  int local_size = 1;
  int gpus = 0;
  int threads = 1;  // that the rank computes with
  int own_cpus = 1;
  int own_cores = 1;
  int host_cpus = 1;  // that the job may use
  int host_cores = 1;
  int installed_cores = 1;
  int lsf_cores = 0;  // that LSF has allotted on each compute host

  /// Looks at this process. `threads` is the framework's count, or 0 for OpenMP's.
  static Situation here(const Environment& environment, int local_size, int threads);
};

/// Sentences by kind. They name no host, so that those of like hosts merge.
using Findings = std::map<std::string, std::string, std::less<>>;

Findings examine(const Situation& situation);

/// Why `origin.size` tasks have each found themselves alone, given the MPI library's name.
std::string explain_lone_tasks(const Origin& origin, std::string_view library);

}  // namespace roundel
