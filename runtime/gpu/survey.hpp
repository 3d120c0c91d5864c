// Decides, from what every member of a process set says of its GPU, how GPU tensors will travel.
#pragma once

#include "ops/nccl/device.hpp"
#include "runtime/base/claims.hpp"

namespace roundel {

/// What one rank tells the others. `host` is equal for the ranks of one host.
Claims describe_gpu(const gpu::Device& device, int rank, int host);

/// Each says why NCCL cannot serve the ranks whose claims have been merged, and how to mend that,
/// or is empty.
std::string why_nccl_is_missing(const Claims& survey);
std::string why_gpus_are_shared(const Claims& survey);

}  // namespace roundel
