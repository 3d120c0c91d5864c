// Maps a reduction onto NCCL, which lacks some of our types and rounds after every addition.
#pragma once

#include "ops/nccl/kernels/convert.hpp"
#include "ops/nccl/nccl_abi.hpp"
#include "ops/reduction.hpp"

namespace roundel::gpu {

/// The wire format of a reduction: the type and operator that NCCL is given, and the conversions
/// before and after it. A plain value.
struct Wire {
  nccl::Type type;
  nccl::Op op;
  Conversion pack;
  Conversion unpack;

  /// With `half_sums`, half types are summed in their own type and not in float32.
  static Wire of(const Reduction& reduction, std::size_t group_size, bool half_sums);

  /// Whether NCCL can read the tensor directly, with no conversion first.
  [[nodiscard]] bool is_direct() const { return pack.mode == Conversion::Mode::kCopy; }
  /// Returns this direct format with ncclAvg doing the division, where that gives the same result.
  /// The tensor then needs no pass of our kernel at all.
  [[nodiscard]] Wire averaged_by_nccl(std::size_t group_size) const;
};

}  // namespace roundel::gpu
