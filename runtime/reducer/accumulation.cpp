#include "runtime/reducer/accumulation.hpp"

#include <cmath>

namespace roundel::reducer {

bool is_plain_division(double factor) {
  constexpr double kRelativeError = 1e-5;
  constexpr double kMostCounted = 256;  // beyond that, too many numbers are nearly whole
  const double divisor = 1 / factor;
  const double count = std::round(divisor);
  const double power_of_two = std::exp2(std::round(std::log2(divisor)));
  const auto is_near = [&](double plain) {
    return std::abs(divisor / plain - 1) <= kRelativeError;
  };
  return (count > 1 && count <= kMostCounted && is_near(count)) ||
         (power_of_two != 1 && is_near(power_of_two));
}

}  // namespace roundel::reducer
