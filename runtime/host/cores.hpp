// This host's processors. A CPU is what Linux numbers, and a core has one or more of them.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

namespace roundel {

using Cpus = std::vector<int>;  // sorted

/// A plain value.
struct Core {
  int numa_node = 0;
  Cpus cpus;
};

/// Those that this thread may run on now.
Cpus own_cpus();
/// Those that it could be moved to, within its container or the scheduler's allocation.
Cpus permitted_cpus();
Cpus online_cpus();
/// Applies to this thread, and to what it starts from now on.
void pin_to(const Cpus& cpus);

/// Groups `cpus` by core, with the cores of a NUMA node next to each other.
std::vector<Core> cores_of(const Cpus& cpus, const std::filesystem::path& sys = "/sys");
int count_numa_nodes(std::span<const Core> cores);

/// How many CPUs' worth of time a container allows, rounded up, if it has a limit.
std::optional<int> cpu_quota(const std::filesystem::path& sys = "/sys");

}  // namespace roundel
