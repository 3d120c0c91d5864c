// The CPUs that this process may run on. A CPU is what Linux numbers: one hardware thread.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace roundel {

using Cpus = std::vector<int>;  // sorted

/// The CPUs in this thread's affinity mask.
Cpus own_cpus();
/// The CPUs that this thread could be moved to, within its container or the scheduler's allocation.
Cpus permitted_cpus();
/// Sets the affinity of this thread, and so of the threads and processes that it starts from now
/// on.
void pin_to(const Cpus& cpus);

/// How many CPUs' worth of time a container allows, rounded up, if it has a limit.
std::optional<int> cpu_quota(const std::filesystem::path& sys = "/sys");

}  // namespace roundel
