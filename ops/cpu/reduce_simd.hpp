// The SIMD implementation of reduce(), and the instruction set that it runs on.
#pragma once

#include <string_view>
#include <vector>

#include "ops/cpu/reduce.hpp"

namespace roundel::cpu {

/// reduce() for floats, and for the unscaled sum, minimum and maximum of integers, on the best
/// instruction set that this CPU has. Every instruction set gives the same bits, NaN payloads
/// aside.
void reduce_simd(const Reduction& reduction, Sources sources, std::byte* output, Sharing sharing,
                 std::size_t count);

/// The name of the instruction set in use.
const char* simd_target();

/// The instruction sets that both this CPU and the build support, best first.
std::vector<std::string_view> simd_targets();
/// Switches to simd_targets()[index]. It is for tests, and no other thread may be in a kernel.
void use_simd_target(std::size_t index);

}  // namespace roundel::cpu
