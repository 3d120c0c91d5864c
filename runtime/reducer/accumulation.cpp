#include "runtime/reducer/accumulation.hpp"

#include <algorithm>
#include <cmath>

namespace roundel::reducer {

bool is_plain_division(double factor) {
  constexpr double kRelativeError = 1e-5;
  // Above 3,000 this is the tighter bound, so that most numbers are still not taken for whole. A
  // float32 norm is accurate enough to meet it up to 100,000.
  constexpr double kMostError = 0.03;
  const double divisor = 1 / factor;
  const double count = std::round(divisor);
  const double power_of_two = std::exp2(std::round(std::log2(divisor)));
  return (count > 1 && std::abs(divisor - count) <= std::min(kRelativeError * count, kMostError)) ||
         (power_of_two != 1 && std::abs(divisor / power_of_two - 1) <= kRelativeError);
}

}  // namespace roundel::reducer
