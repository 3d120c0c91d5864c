// Which GPUs CUDA would show this process, learnt without starting CUDA.
#pragma once

#include <filesystem>
#include <vector>

#include "runtime/host/environment.hpp"

namespace roundel {

/// The NVIDIA device files that this process may use, which a scheduler's cgroup limits.
int count_gpu_devices(const std::filesystem::path& dev = "/dev");

/// Each as CUDA_VISIBLE_DEVICES names it. `devices` is 0 if their number is not known, as before
/// the driver's first use; the variable is then believed.
std::vector<std::string> visible_gpus(const Environment& environment, int devices);

}  // namespace roundel
