#include "ops/cpu/strided_copy.hpp"

#include <cstring>

namespace roundel::cpu {
namespace {

template <std::int64_t kSize>
void copy_from_dim(const TensorView& from, const TensorView& to, std::size_t dim,
                   const std::byte* source, std::byte* destination) {
  const std::int64_t extent = from.shape[dim];
  const std::int64_t source_stride = from.strides[dim] * kSize;
  const std::int64_t destination_stride = to.strides[dim] * kSize;
  if (dim + 1 < from.shape.size()) {
    for (std::int64_t i = 0; i < extent; ++i) {
      copy_from_dim<kSize>(from, to, dim + 1, source + i * source_stride,
                           destination + i * destination_stride);
    }
  } else if (source_stride == kSize && destination_stride == kSize) {
    std::memcpy(destination, source, static_cast<std::size_t>(extent * kSize));
  } else {
    for (std::int64_t i = 0; i < extent; ++i) {
      std::memcpy(destination + i * destination_stride, source + i * source_stride, kSize);
    }
  }
}

}  // namespace

void strided_copy(const TensorView& from, const TensorView& to) {
  if (count_of(from.shape) == 0) return;
  const auto* source = static_cast<const std::byte*>(from.data);
  auto* destination = static_cast<std::byte*>(to.data);
  if (is_row_major(from) && is_row_major(to)) {
    std::memcpy(destination, source, bytes_of(from));
    return;
  }
  switch (size_of(from.dtype)) {
    case 1: return copy_from_dim<1>(from, to, 0, source, destination);
    case 2: return copy_from_dim<2>(from, to, 0, source, destination);
    case 4: return copy_from_dim<4>(from, to, 0, source, destination);
    case 8: return copy_from_dim<8>(from, to, 0, source, destination);
    default: return copy_from_dim<16>(from, to, 0, source, destination);
  }
}

}  // namespace roundel::cpu
