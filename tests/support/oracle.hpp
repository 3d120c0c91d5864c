// The oracle: a reference implementation of the documented arithmetic. It works on one element at a
// time, shares no code with the kernels, and uses Eigen's half types.
#pragma once

#include <cstddef>
#include <random>
#include <vector>

#include "roundel/types.hpp"

namespace roundel::test {

using Bytes = std::vector<std::byte>;

/// The operator and scale factors of a reduction, as a user gives them, and its placement.
struct Arithmetic {
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1.0;
  double postscale = 1.0;
  /// A number for each term that is equal for those of one host. If empty, all are of one host.
  std::vector<int> hosts{};
};

/// `terms` has each rank's elements, in rank order.
Bytes expected_reduction(DType dtype, const Arithmetic& arithmetic,
                         const std::vector<Bytes>& terms);

/// Whether the elements have the same bits, or are both NaN.
bool same_elements(DType dtype, const Bytes& left, const Bytes& right);

/// Random bit patterns, which include NaNs, infinities, subnormals and the integers' extremes.
Bytes arbitrary_elements(DType dtype, std::size_t count, std::mt19937_64& random);

/// Makes the tiniest floats larger. An average across hosts may round those more than once.
void avoid_underflow(DType dtype, Bytes& elements);

/// Random floats that are small whole numbers, whose sums and products are exact in any order. For
/// other types it is the same as arbitrary_elements().
Bytes exact_elements(DType dtype, std::size_t count, std::mt19937_64& random);

}  // namespace roundel::test
