// Adasum of two vectors: (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b. Orthogonal vectors add, and
// equal ones give themselves. It is in two steps, so that members can each hold a slice.
#pragma once

#include <span>

#include "ops/dtype.hpp"

namespace roundel::adasum {

/// Of slices, they add up to those of the whole vectors.
struct Products {
  double aa = 0;
  double ab = 0;
  double bb = 0;
};

/// Slices of one length. `dtype` is a real float, and both are aligned to it.
struct Pair {
  DType dtype;
  std::span<std::byte> a;
  std::span<std::byte> b;
};

Products products_of(const Pair& pair);

/// Overwrites `pair.a`. `whole` are the products of the whole vectors.
void combine(const Pair& pair, const Products& whole);

}  // namespace roundel::adasum
