#pragma once

#include "ops/cpu/reduce.hpp"

namespace roundel::cpu {

/// reduce() for floats, and for the unscaled sum, minimum and maximum of integers, on the best
/// instruction set that this CPU has. Every instruction set gives the same bits, NaN payloads
/// aside.
void reduce_simd(const Reduction& reduction, Sources sources, std::byte* output, std::byte* mirror,
                 std::size_t count);

/// The name of that instruction set.
const char* simd_target();

}  // namespace roundel::cpu
