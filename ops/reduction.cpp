#include "ops/reduction.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>

namespace roundel {
namespace {

Combine combine_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::kAverage:
    case ReduceOp::kSum: return Combine::kSum;
    case ReduceOp::kAdasum: return Combine::kAdasum;
    case ReduceOp::kMin: return Combine::kMin;
    case ReduceOp::kMax: return Combine::kMax;
    case ReduceOp::kProduct: return Combine::kProduct;
    case ReduceOp::kBitwiseAnd: return Combine::kAnd;
    case ReduceOp::kBitwiseOr: return Combine::kOr;
    case ReduceOp::kBitwiseXor: return Combine::kXor;
  }
  throw UsageError(fmt::format("op is {}, but must be Average, Sum, Adasum, Min, Max or Product",
                               static_cast<int>(op)));
}

}  // namespace

Reduction Reduction::of(DType dtype, ReduceOp op, double prescale, double postscale, int ranks) {
  if (!std::isfinite(prescale) || !std::isfinite(postscale)) {
    throw UsageError(
        fmt::format("scale factors must be finite, but are {} and {}", prescale, postscale));
  }
  Combine combine = combine_of(op);
  const int divisor = op == ReduceOp::kAverage ? ranks : 1;
  if (op == ReduceOp::kAdasum) {
    if (info(dtype).category != Category::kFloat) {
      throw UsageError(fmt::format("Adasum is for real floating-point tensors, and this one is {}",
                                   info(dtype).name));
    }
    if (ranks == 1) combine = Combine::kSum;
  } else if (is_bitwise(op)) {
    if (dtype == DType::kBool) dtype = DType::kUInt8;
    if (!is_integer(dtype) || prescale != 1.0 || postscale != 1.0) {
      throw UsageError(fmt::format(
          "{} needs an integer or bool tensor and no scale factors, and this tensor is {}",
          name_of(op), info(dtype).name));
    }
  } else if (dtype == DType::kBool) {
    if (op == ReduceOp::kAverage || prescale != 1.0 || postscale != 1.0) {
      throw UsageError(
          "a bool tensor cannot be averaged or scaled; use op=Max for 'any' or op=Min for 'all', "
          "or convert it to a number first");
    }
    dtype = DType::kUInt8;
    combine = op == ReduceOp::kSum || op == ReduceOp::kMax ? Combine::kMax : Combine::kMin;
  } else if (info(dtype).category == Category::kComplex) {
    if (combine != Combine::kSum) {
      throw UsageError(fmt::format("a {} tensor can be reduced with Sum or Average, not with {}",
                                   info(dtype).name, name_of(op)));
    }
    dtype = dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
  }
  return {dtype, dtype, combine, divisor, prescale, postscale};
}

int Reduction::headroom_for(std::size_t terms) const {
  return divisor == 1 || is_integer(input) ? 1 : static_cast<int>(std::bit_ceil(terms));
}

DType Reduction::accumulator() const {
  if (input == DType::kFloat16 || input == DType::kBFloat16) return DType::kFloat32;
  if (!is_integer(input)) return input;
  if (output == kInt128 || (divisor != 1 && size_of(output) == 8)) return kInt128;
  if (!scales_total()) return input;
  return info(input).category == Category::kSigned ? DType::kInt64 : DType::kUInt64;
}

Reduction Reduction::first_stage(std::size_t most_terms) const {
  return {input, accumulator(), combine, headroom_for(most_terms), prescale, 1.0};
}

Reduction Reduction::last_stage(std::size_t most_terms) const {
  Reduction stage{accumulator(), output, combine, divisor, 1.0, postscale};
  stage.headroom = headroom * headroom_for(most_terms);
  return stage;
}

std::string_view name_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::kAverage: return "Average";
    case ReduceOp::kSum: return "Sum";
    case ReduceOp::kAdasum: return "Adasum";
    case ReduceOp::kMin: return "Min";
    case ReduceOp::kMax: return "Max";
    case ReduceOp::kProduct: return "Product";
    case ReduceOp::kBitwiseAnd: return "bitwise AND";
    case ReduceOp::kBitwiseOr: return "bitwise OR";
    case ReduceOp::kBitwiseXor: return "bitwise XOR";
  }
  return "an unknown op";
}

}  // namespace roundel
