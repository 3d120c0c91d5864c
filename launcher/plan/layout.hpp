// How many ranks go on which host. Pure functions, which throw BadInput.
#pragma once

#include <functional>

#include "launcher/input/allocation.hpp"
#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// A plain value.
struct Shape {
  int gpus = 0;
  int numa_nodes = 1;
  int cores = 1;
};

/// One host's part of a job. A plain value.
struct Share {
  std::string host;
  int ranks = 0;
  int allotted_cpus = 0;  // by the scheduler; 0 if that is not known

  bool operator==(const Share&) const = default;
};

/// Ranks are numbered host by host.
using Shares = std::vector<Share>;

int count_ranks(const Shares& shares);
bool is_even(const Shares& shares);

/// A plain value.
struct Layout {
  Shares shares;
  std::string note;  // on a count that we chose
};

/// The shape of each host, in order. It is called only for hosts whose count depends on that.
using Survey = std::function<std::vector<Shape>(const Shares&)>;

/// Whether the plan may go wrong unless every node's `gpus` is filled in first.
bool needs_gpus_counted(const Options& options, const Allocation& allocation);

/// The user's hosts come before the allocation's, and those before this host.
Layout lay_out(const Options& options, const Allocation& allocation, const Survey& survey);

}  // namespace roundel::launcher
