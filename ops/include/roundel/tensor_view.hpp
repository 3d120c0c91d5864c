// The description of a tensor's memory. It is installed because the templates in roundel.hpp need
// it, and is not part of the public interface.
#pragma once

#include <cstdint>
#include <vector>

#include "roundel/types.hpp"

namespace roundel::detail {

/// A non-owning view of a strided array. Strides count elements and may be zero or negative.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};

}  // namespace roundel::detail
