// Runs our GPU kernels on the host.
#pragma once

#include "ops/nccl/kernels/grid.hpp"

namespace roundel::test {

/// Runs a kernel's grid on the host, backwards, since a GPU promises no order.
template <typename Parameters>
void run_kernel(const Parameters& parameters) {
  for (std::uint32_t block = parameters.blocks(); block-- > 0;) {
    for (std::uint32_t thread = gpu::kBlockThreads; thread-- > 0;) parameters.run(block, thread);
  }
}

}  // namespace roundel::test
