// The arithmetic of one reduction, as back ends and kernels see it.
#pragma once

#include "ops/dtype.hpp"

namespace roundel {

/// The operator of a reduction. kAdasum is not elementwise, and only AdasumBackend accepts it.
enum class Combine : std::uint8_t { kSum, kMin, kMax, kProduct, kAdasum, kAnd, kOr, kXor };

constexpr bool is_bitwise(ReduceOp op) {
  return op == ReduceOp::kBitwiseAnd || op == ReduceOp::kBitwiseOr || op == ReduceOp::kBitwiseXor;
}

/// The types, operator and scale factors of one reduction.
///
/// Each input is multiplied by `prescale` and rounded to `input`; the inputs are combined in a
/// fixed order in accumulator(); the total is multiplied by `postscale / divisor` and rounded to
/// `output`. Both types are integers or real floats, and they differ only in first_stage() and
/// last_stage(). An average that fits `output` does not overflow, even where its total would.
struct Reduction {
  DType input = DType::kFloat32;
  DType output = DType::kFloat32;
  Combine combine = Combine::kSum;
  int divisor = 1;
  double prescale = 1.0;
  double postscale = 1.0;
  /// Lets a back end sum float16 or bfloat16 in that type, where float32 would mean more traffic.
  bool allows_half_sums = false;
  /// In a last_stage(), the power of two by which earlier stages have divided their totals.
  int headroom = 1;

  /// Lowers a user's request: Average becomes a sum with a divisor, bool becomes bytes and a
  /// complex number two reals. Throws UsageError for a request that has no meaning.
  static Reduction of(DType dtype, ReduceOp op, double prescale, double postscale, int ranks);

  [[nodiscard]] bool scales_total() const { return divisor != 1 || postscale != 1.0; }
  /// Whether it only combines, and neither converts nor scales.
  [[nodiscard]] bool is_plain() const {
    return input == output && prescale == 1.0 && !scales_total();
  }
  /// What the total is multiplied by.
  [[nodiscard]] double total_factor() const { return postscale * headroom / divisor; }

  /// A power of two to divide by, so that the sum of `terms` of a float average cannot overflow.
  /// That division is exact, short of underflow. For other reductions it is 1.
  [[nodiscard]] int headroom_for(std::size_t terms) const;

  /// float32 for half types, 128 bits for an average of 64-bit integers, 64 bits for other integers
  /// whose total is scaled, and otherwise `input`.
  [[nodiscard]] DType accumulator() const;

  /// The same reduction in two stages, with partial totals kept in accumulator() between them.
  /// No partial total may have more than `most_terms` terms. A last stage can be split again.
  [[nodiscard]] Reduction first_stage(std::size_t most_terms) const;
  [[nodiscard]] Reduction last_stage(std::size_t most_terms) const;

  bool operator==(const Reduction&) const = default;
};

std::string_view name_of(ReduceOp op);

}  // namespace roundel
