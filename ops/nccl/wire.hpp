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

  /// The count that NCCL is given for so many of a tensor's elements.
  [[nodiscard]] std::size_t count_for(std::size_t elements) const {
    return pack.wire == kInt128 ? 2 * elements : elements;
  }

  /// Whether NCCL can read the tensor directly, if it multiplies by `pack.shrink` itself.
  [[nodiscard]] bool is_direct() const { return pack.wire == pack.tensor && !pack.scales; }
  /// `pack.shrink` in the wire's float type, in the low bits.
  [[nodiscard]] std::uint64_t shrink_as_element() const;
};

}  // namespace roundel::gpu
