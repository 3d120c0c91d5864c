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

  [[nodiscard]] bool keeps_type() const { return pack.wire == pack.tensor; }
  /// Whether NCCL's own arithmetic is all that the reduction needs.
  [[nodiscard]] bool is_plain() const {
    return pack.mode == Conversion::Mode::kCopy && unpack.mode == Conversion::Mode::kCopy;
  }
  /// Whether a half type is summed in float32. The ranks can then exchange their terms in the half
  /// type, and add them with a kernel of ours. That path uses pack_halves() and add_halves() in
  /// place of `pack` and `unpack`.
  [[nodiscard]] bool widens_halves() const {
    return op == nccl::Op::kSum && pack.wire == DType::kFloat32 && !keeps_type();
  }
  [[nodiscard]] Conversion pack_halves() const;
  [[nodiscard]] Conversion add_halves(std::size_t terms, std::size_t term_stride) const;
};

}  // namespace roundel::gpu
