// How many ranks go on which host. Pure functions, which throw BadInput.
#pragma once

#include <functional>

#include "launcher/input/allocation.hpp"
#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// The counts of a host's hardware that decide how many ranks it gets. A plain value.
struct Hardware {
  int gpus = 0;
  int numa_nodes = 1;
  int cores = 1;
};

/// One host's part of a job. A plain value.
struct HostShare {
  std::string host;
  int ranks = 0;
  int allotted_cpus = 0;  // by the scheduler; 0 if that is not known

  bool operator==(const HostShare&) const = default;
};

/// The hosts of a job, in order. Ranks are numbered host by host.
using HostShares = std::vector<HostShare>;

int count_ranks(const HostShares& shares);
bool is_even(const HostShares& shares);

/// A copy of `options` that asks for exactly these hosts and ranks.
Options with_hosts(Options options, const HostShares& shares);

/// The result of lay_out(). A plain value.
struct Layout {
  HostShares shares;
  std::string note;  // explains the count of ranks, if the user did not give it
};

/// Asks hosts for their hardware, and returns the answers in order. It is called only for the hosts
/// whose count of ranks depends on the answer.
using Survey = std::function<std::vector<Hardware>(const HostShares&)>;

/// Whether the plan may go wrong unless every node's `gpus` is filled in first.
bool needs_gpus_counted(const Options& options, const Allocation& allocation);

/// Places the ranks on the user's hosts, or else on the allocation's, or else on this host.
Layout lay_out(const Options& options, const Allocation& allocation, const Survey& survey);

}  // namespace roundel::launcher
