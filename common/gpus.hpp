// Which GPUs CUDA would show this process, learnt without starting CUDA.
#pragma once

#include <filesystem>
#include <vector>

#include "common/environment.hpp"
#include "common/topology.hpp"

namespace roundel {

/// Counts the NVIDIA device files that this process may use. A scheduler's cgroup may limit them.
int count_gpu_devices(const std::filesystem::path& dev = "/dev");

/// The visible GPUs, each as CUDA_VISIBLE_DEVICES names it. `devices` is the number of device
/// files, or 0 if that is not known, as before the driver's first use. The variable is then
/// trusted.
std::vector<std::string> visible_gpus(const Environment& environment, int devices);

/// A GPU that the driver lets this process use. A plain value.
struct UsableGpu {
  PciGpu pci;
  std::string uuid;  // empty if the driver does not say
};

/// The GPUs among `installed` that CUDA would number: a container or a scheduler's cgroup may hide
/// some from this process. If no driver describes them under `root`, all of them count.
std::vector<UsableGpu> usable_gpus(std::span<const PciGpu> installed,
                                   const std::filesystem::path& root = "/");

/// The PCI devices behind CUDA's devices 0, 1 and so on. The list is empty if only CUDA could tell:
/// for MIG instances, and for GPUs of several models unless CUDA_DEVICE_ORDER numbers them by bus.
std::vector<PciGpu> locate_visible_gpus(const Environment& environment,
                                        std::span<const UsableGpu> usable);

}  // namespace roundel
