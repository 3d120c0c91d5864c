// Runs our GPU kernels on the host.
#pragma once

#include "ops/nccl/kernels/convert.hpp"
#include "ops/nccl/kernels/strided.hpp"

namespace roundel::test {

/// These run a grid backwards, since a GPU promises no order.
void run_kernel(const gpu::ConvertBatch& batch);
void run_kernel(const gpu::StridedCopy& copy);

}  // namespace roundel::test
