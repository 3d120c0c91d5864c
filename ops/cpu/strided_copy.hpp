// Copies of non-contiguous tensors in host memory.
#pragma once

#include "ops/layout.hpp"

namespace roundel::cpu {

/// Copies between two tensors of one shape and dtype, whatever their strides.
void strided_copy(const TensorView& from, const TensorView& to);

}  // namespace roundel::cpu
