#pragma once

#include "tests/support/gpu_program.hpp"

namespace roundel::test {

/// Every rank calls it. In each step the program's stream fills some tensors behind a backlog of
/// other work, has them reduced, and copies the sums away just before it refills them. The host
/// waits for the device only at the end. The backlog is a few copies of `backlog_count` floats,
/// which must outlast a launch. Returns how many sums were wrong.
int count_misordered_sums(Runtime& runtime, const GpuProgram& program, int steps,
                          std::size_t largest, std::size_t backlog_count);

}  // namespace roundel::test
