// Not part of the public interface: the templates in roundel.hpp need it.
#pragma once

#include <cstdint>
#include <vector>

#include "roundel/types.hpp"

namespace roundel::detail {

/// Somebody else's array. Strides count elements and may be zero or negative.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};

}  // namespace roundel::detail
