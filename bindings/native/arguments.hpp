// Converts the arguments that users pass, with errors in their own terms.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>

#include <string_view>

namespace roundel::python {

namespace nb = nanobind;

[[noreturn]] inline void refuse_argument(nb::handle value, std::string_view name,
                                         std::string_view expected) {
  throw nb::type_error(
      fmt::format("{} must be {}, but is {}", name, expected, nb::repr(value).c_str()).c_str());
}

/// Converts an argument that the user passed. nanobind's own error would quote this module's
/// signatures, which users never see.
template <typename T>
T argument(nb::handle value, std::string_view name, std::string_view expected) {
  T result{};
  if (!nb::try_cast(value, result)) refuse_argument(value, name, expected);
  return result;
}

}  // namespace roundel::python
