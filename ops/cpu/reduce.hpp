// Elementwise reduction, scaling and conversion in one pass.
#pragma once

#include <span>

#include "ops/byte_list.hpp"
#include "ops/reduction.hpp"

namespace roundel::cpu {

using Sources = std::span<const std::byte* const>;

/// Reduces `count` elements of each source, in the order given, into `output` and, unless it is
/// null, `mirror`. Either may be one of the sources. Nothing need be aligned.
void reduce(const Reduction& reduction, Sources sources, std::byte* output, std::byte* mirror,
            std::size_t count);

/// A position in a list, in elements.
struct ListPosition {
  const ByteList* list;
  std::size_t element;
};

/// reduce() with the output in a list. Source `own` is read from the list `input`, whatever its
/// pointer. The pointers in `sources` are used up.
void reduce_lists(const Reduction& reduction, std::span<const std::byte*> sources, std::size_t own,
                  ListPosition input, ListPosition output, std::byte* mirror, std::size_t count);

}  // namespace roundel::cpu
