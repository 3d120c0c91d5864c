// Which GPUs CUDA would show this process, learnt without starting CUDA.
#pragma once

#include <filesystem>
#include <vector>

#include "common/environment.hpp"
#include "common/topology.hpp"

namespace roundel {

/// The NVIDIA device files that this process may use, which a scheduler's cgroup limits.
int count_gpu_devices(const std::filesystem::path& dev = "/dev");

/// Each as CUDA_VISIBLE_DEVICES names it. `devices` is 0 if their number is not known, as before
/// the driver's first use; the variable is then believed.
std::vector<std::string> visible_gpus(const Environment& environment, int devices);

/// A GPU that the driver lets this process use. A plain value.
struct UsableGpu {
  PciGpu pci;
  std::string uuid;  // empty if the driver does not say
};

/// Those of `installed` that CUDA would number, since a container or a scheduler's cgroup may keep
/// some from this process. Where no driver describes them under `root`, that is all of them.
std::vector<UsableGpu> usable_gpus(std::span<const PciGpu> installed,
                                   const std::filesystem::path& root = "/");

/// Where CUDA's devices 0, 1 and so on are. It is empty if only CUDA could tell: for MIG instances,
/// and for GPUs of several models unless CUDA_DEVICE_ORDER numbers them by bus.
std::vector<PciGpu> locate_visible_gpus(const Environment& environment,
                                        std::span<const UsableGpu> usable);

}  // namespace roundel
