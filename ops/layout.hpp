// Where a tensor's elements lie in memory.
#pragma once

#include <span>

#include "ops/dtype.hpp"
#include "roundel/tensor_view.hpp"

namespace roundel {

using detail::TensorView;

/// The number of elements.
std::size_t count_of(std::span<const std::int64_t> shape);

inline std::size_t bytes_of(const TensorView& tensor) {
  return count_of(tensor.shape) * size_of(tensor.dtype);
}

std::vector<std::int64_t> row_major_strides(std::span<const std::int64_t> shape);
/// A tensor of the model's dtype and shape, which lies at `data` in row-major order.
inline TensorView row_major_at(std::byte* data, const TensorView& model) {
  return {data, model.dtype, model.shape, row_major_strides(model.shape)};
}

bool is_row_major(const TensorView& tensor);

/// Whether the elements fill one block from `data` on, in any order of dimensions.
bool is_dense(const TensorView& tensor);

/// Whether two tensors of one shape keep their elements at the same offsets.
bool same_layout(const TensorView& left, const TensorView& right);

/// Whether a dimension repeats one element, as expand() and broadcast_to() make it.
bool repeats_elements(const TensorView& tensor);

}  // namespace roundel
