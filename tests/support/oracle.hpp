// The documented arithmetic, one element at a time, sharing no code with the kernels.
// The half types are Eigen's.
#pragma once

#include <cstddef>
#include <random>
#include <vector>

#include "roundel/types.hpp"

namespace roundel::test {

using Bytes = std::vector<std::byte>;

struct Arithmetic {
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1.0;
  double postscale = 1.0;
};

/// `terms` has each rank's elements, in rank order.
Bytes expected_reduction(DType dtype, const Arithmetic& arithmetic,
                         const std::vector<Bytes>& terms);

/// Whether the elements have the same bits, or are both NaN.
bool same_elements(DType dtype, const Bytes& left, const Bytes& right);

/// Any bits at all: NaNs, infinities, subnormals and the integers' extremes.
Bytes arbitrary_elements(DType dtype, std::size_t count, std::mt19937_64& random);

/// Floats that are small whole numbers, whose sums and products are exact in any order. Other
/// types as above.
Bytes exact_elements(DType dtype, std::size_t count, std::mt19937_64& random);

}  // namespace roundel::test
