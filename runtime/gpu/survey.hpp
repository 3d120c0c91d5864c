// Decides, from what every member of a process set says of its GPU, how GPU tensors will travel.
#pragma once

#include "ops/nccl/device.hpp"
#include "runtime/base/claims.hpp"

namespace roundel {

/// Describes this rank's GPU and NCCL library. The claims of all members, once merged, are the
/// survey from which they decide whether NCCL can be used. `host` is this rank's host id.
Claims describe_gpu(const gpu::Device& device, int rank, int host);

/// Says why the surveyed ranks have no common NCCL, and how to fix that. Empty if they have one.
std::string why_nccl_is_missing(const Claims& survey);
/// Says which of the surveyed ranks share a GPU, and how to fix that. Empty if none do.
std::string why_gpus_are_shared(const Claims& survey);

}  // namespace roundel
