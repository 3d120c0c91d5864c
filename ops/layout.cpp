#include "ops/layout.hpp"

namespace roundel {

std::size_t count_of(std::span<const std::int64_t> shape) {
  std::size_t count = 1;
  for (const std::int64_t extent : shape) count *= static_cast<std::size_t>(extent);
  return count;
}

std::vector<std::int64_t> row_major_strides(std::span<const std::int64_t> shape) {
  std::vector<std::int64_t> strides(shape.size(), 1);
  for (std::size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * shape[dim];
  return strides;
}

bool is_row_major(const TensorView& tensor) {
  std::int64_t expected = 1;
  for (std::size_t dim = tensor.shape.size(); dim-- > 0;) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] != expected) {
      return count_of(tensor.shape) == 0;
    }
    expected *= tensor.shape[dim];
  }
  return true;
}

bool is_dense(const TensorView& tensor) {
  // Grows a contiguous block, each time by the dimension whose stride is the block's size.
  const auto count = static_cast<std::int64_t>(count_of(tensor.shape));
  for (std::int64_t filled = 1; filled < count;) {
    std::size_t dim = 0;
    while (dim < tensor.shape.size() && (tensor.shape[dim] == 1 || tensor.strides[dim] != filled)) {
      ++dim;
    }
    if (dim == tensor.shape.size()) return false;
    filled *= tensor.shape[dim];
  }
  return true;
}

bool same_layout(const TensorView& left, const TensorView& right) {
  for (std::size_t dim = 0; dim < left.shape.size(); ++dim) {
    if (left.shape[dim] > 1 && left.strides[dim] != right.strides[dim]) return false;
  }
  return true;
}

bool repeats_elements(const TensorView& tensor) {
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] == 0) return count_of(tensor.shape) != 0;
  }
  return false;
}

}  // namespace roundel
