#pragma once

#include "ops/cpu/reduce.hpp"

namespace roundel::cpu {

/// reduce() for integers that are scaled, averaged or multiplied, carried out in 64 bits.
/// Scaling truncates toward zero and saturates; sums and products wrap.
void reduce_wide(const Reduction& reduction, Sources sources, std::byte* output, std::byte* mirror,
                 std::size_t count);

}  // namespace roundel::cpu
