// Reduces as NCCL does, with the quirks that our back end has to work around.
#pragma once

#include <string>
#include <vector>

#include "ops/nccl/nccl_abi.hpp"

namespace roundel::test {

std::size_t size_of(gpu::nccl::Type type);

/// Reduces `terms`, which has each rank's elements. Every addition rounds to the type; the rank
/// that a sum starts from depends on the element's position, as in a ring; minimum and maximum drop
/// a NaN.
std::string reduce_like_nccl(gpu::nccl::Type type, gpu::nccl::Op op,
                             const std::vector<std::string>& terms);

}  // namespace roundel::test
