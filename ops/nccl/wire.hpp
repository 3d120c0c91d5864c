// How a reduction is put to NCCL, which lacks some of our types and rounds after every addition.
#pragma once

#include "ops/nccl/kernels/convert.hpp"
#include "ops/nccl/nccl_abi.hpp"
#include "ops/reduction.hpp"

namespace roundel::gpu {

/// A plain value.
struct Wire {
  nccl::Type type;
  nccl::Op op;
  Conversion pack;
  Conversion unpack;

  /// With `half_sums`, half types are added as they are and not as float32.
  static Wire of(const Reduction& reduction, std::size_t group_size, bool half_sums);

  /// Whether NCCL can read the tensor itself.
  [[nodiscard]] bool is_direct() const { return pack.mode == Conversion::Mode::kCopy; }
  /// For a direct one: the same, with NCCL doing the division where it gets the same result.
  /// That saves the only pass which the tensor would need from our kernel.
  [[nodiscard]] Wire averaged_by_nccl(std::size_t group_size) const;
};

}  // namespace roundel::gpu
