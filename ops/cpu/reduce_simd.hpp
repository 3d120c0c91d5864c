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

/// The name of that instruction set.
const char* simd_target();

/// Those that both this CPU and the build have, best first.
std::vector<std::string_view> simd_targets();
/// For tests, while no other thread is in a kernel. `index` is a place in simd_targets().
void use_simd_target(std::size_t index);

}  // namespace roundel::cpu
