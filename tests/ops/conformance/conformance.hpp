// The one suite that every back end must pass.
#pragma once

#include "tests/support/gpu_program.hpp"

namespace roundel::test {

/// Settings with chunks so small that short tensors cross every boundary, and a cache small enough
/// to evict.
Environment tiny_chunks();

/// Checks random operations against the oracle. Every rank calls it with the same arguments. Each
/// *wave* submits several operations on the given process sets, in a different order on each rank,
/// and then checks all their results. Given each rank's host, it also uses floats whose sum depends
/// on the order, as it cannot for NCCL. With `gpu`, most tensors are on the GPU.
void check_conformance(Runtime& runtime, const std::map<int, std::vector<int>>& process_sets,
                       std::uint64_t seed, int waves, const std::vector<int>& hosts,
                       const GpuProgram* gpu = nullptr);

/// Checks that allreduce and reducescatter average values whose sum would overflow, in every dtype.
void check_large_averages(Runtime& runtime, const GpuProgram* gpu = nullptr);

/// Checks that the ranks other than 1 get the Min, Max and Product of their own values alone. Rank
/// 1 must be in join().
void check_without_rank_1(Runtime& runtime, const GpuProgram* gpu = nullptr);

/// Checks that a float sum which rounds gives the same bits on every rank, and again when repeated.
void check_same_bits_everywhere(Runtime& runtime);

}  // namespace roundel::test
