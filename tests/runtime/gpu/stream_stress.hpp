// A stress test of stream synchronisation, which runs on both simulated and real GPUs.
#pragma once

#include "tests/support/gpu_program.hpp"

namespace roundel::test {

/// Returns how many sums are wrong because streams were not ordered. Every rank must call it. In
/// each step the program's stream fills some tensors behind a backlog of other work, has them
/// reduced, and copies the sums away just before it refills them. The host waits for the device
/// only at the end. The backlog is a few copies of `backlog_count` floats, which must take longer
/// than a launch.
int count_misordered_sums(Runtime& runtime, const GpuProgram& program, int steps,
                          std::size_t largest, std::size_t backlog_count);

}  // namespace roundel::test
