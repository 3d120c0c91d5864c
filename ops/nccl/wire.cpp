#include "ops/nccl/wire.hpp"

namespace roundel::gpu {
namespace {

using Mode = Conversion::Mode;

nccl::Type nccl_type(DType dtype) {
  if (dtype == kInt128) return nccl::Type::kInt64;  // two of them: see Limbs
  switch (dtype) {
    case DType::kInt8: return nccl::Type::kInt8;
    case DType::kUInt8: return nccl::Type::kUInt8;
    case DType::kInt32: return nccl::Type::kInt32;
    case DType::kUInt32: return nccl::Type::kUInt32;
    case DType::kInt64: return nccl::Type::kInt64;
    case DType::kUInt64: return nccl::Type::kUInt64;
    case DType::kFloat16: return nccl::Type::kFloat16;
    case DType::kBFloat16: return nccl::Type::kBFloat16;
    case DType::kFloat32: return nccl::Type::kFloat32;
    case DType::kFloat64: return nccl::Type::kFloat64;
    default: throw std::logic_error("NCCL has no such type");
  }
}

nccl::Op nccl_op(Combine combine) {
  switch (combine) {
    case Combine::kMin: return nccl::Op::kMin;
    case Combine::kMax: return nccl::Op::kMax;
    case Combine::kProduct: return nccl::Op::kProduct;
    default: return nccl::Op::kSum;
  }
}

/// Whether summing in a half type gives the same bits as summing in float32. A sum of two terms is
/// rounded only once in any type. bfloat16 has float32's range, so its sum can also be halved
/// afterwards.
bool half_sum_is_exact(const Reduction& reduction, std::size_t group_size) {
  return group_size <= 2 && reduction.postscale == 1.0 &&
         (reduction.divisor == 1 || reduction.input == DType::kBFloat16);
}

DType wire_type(const Reduction& reduction, std::size_t group_size, bool half_sums) {
  const DType accumulator = reduction.accumulator();
  if (accumulator == DType::kInt16) return DType::kInt32;
  if (accumulator == DType::kUInt16) return DType::kUInt32;
  if (is_integer(accumulator)) return accumulator;
  if (reduction.combine == Combine::kMin || reduction.combine == Combine::kMax) {
    return accumulator == DType::kFloat64 ? DType::kInt64 : DType::kInt32;
  }
  const bool stays =
      reduction.combine == Combine::kSum && (half_sums || half_sum_is_exact(reduction, group_size));
  return stays ? reduction.input : accumulator;
}

}  // namespace

Wire Wire::of(const Reduction& reduction, std::size_t group_size, bool half_sums) {
  const DType type = wire_type(reduction, group_size, half_sums || reduction.allows_half_sums);
  const Conversion copy{.word_size = static_cast<std::uint8_t>(size_of(type)),
                        .tensor = reduction.input,
                        .wire = type,
                        .nan_is_least = reduction.combine == Combine::kMin};
  Wire wire{nccl_type(type), nccl_op(reduction.combine), copy, copy};

  // The CPU path redoes an average that has overflowed, but NCCL cannot. So the terms of a float
  // average are always divided by a power of two first.
  const int headroom = reduction.headroom_for(group_size);
  wire.pack.factor = reduction.prescale;
  wire.pack.scales = reduction.prescale != 1.0;
  wire.pack.shrink = 1 / static_cast<float>(headroom);
  if (!wire.keeps_type() || wire.pack.scales || headroom != 1) wire.pack.mode = Mode::kPack;

  wire.unpack.scales = reduction.postscale != 1.0;
  wire.unpack.divisor = reduction.divisor;
  wire.unpack.factor = reduction.total_factor() * headroom;
  if (type != reduction.input || wire.unpack.scales || reduction.divisor != headroom) {
    wire.unpack.mode = Mode::kUnpack;
  }
  return wire;
}

Conversion Wire::pack_halves() const {
  Conversion halves = pack;
  halves.mode = pack.scales ? Mode::kPack : Mode::kCopy;
  halves.word_size = sizeof(Float16);
  halves.wire = pack.tensor;
  halves.shrink = 1;
  return halves;
}

Conversion Wire::add_halves(std::size_t terms, std::size_t term_stride) const {
  Conversion sum = unpack;
  sum.mode = Mode::kAdd;
  sum.wire = unpack.tensor;
  sum.shrink = pack.shrink;
  sum.terms = static_cast<std::uint32_t>(terms);
  sum.term_stride = static_cast<std::uint32_t>(term_stride);
  return sum;
}

}  // namespace roundel::gpu
