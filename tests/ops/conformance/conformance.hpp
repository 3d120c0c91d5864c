// The one suite that every back end must pass.
#pragma once

#include "tests/support/gpu_program.hpp"

namespace roundel::test {

/// Chunks so small that short tensors cross every boundary, and a cache small enough to evict.
Environment tiny_chunks();

/// Every rank calls it with the same arguments. Each wave submits random operations on the given
/// process sets, in another order on each rank, and checks every result against the oracle.
/// `sums_in_rank_order` also lets it use floats whose sum depends on the order. With `gpu`, most
/// tensors are on the GPU.
void check_conformance(Runtime& runtime, const std::map<int, std::vector<int>>& process_sets,
                       std::uint64_t seed, int waves, bool sums_in_rank_order,
                       const GpuProgram* gpu = nullptr);

/// Float sums that round: every rank must still get the same bits, and get them again.
void check_same_bits_everywhere(Runtime& runtime);

}  // namespace roundel::test
