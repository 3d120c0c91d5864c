// Elementwise reduction, scaling and conversion in one pass.
#pragma once

#include <optional>
#include <span>

#include "ops/byte_list.hpp"
#include "ops/reduction.hpp"

namespace roundel::cpu {

using Sources = std::span<const std::byte* const>;

/// For sources that other cores have written. A plain value.
struct Sharing {
  /// Unless it is null, it gets a second copy of the output.
  std::byte* mirror = nullptr;
  /// A hint that this core is about to write over all the sources but this one.
  std::optional<std::size_t> claims_all_but{};
};

/// Reduces `count` elements of each source, in the order given, into `output`. That and the mirror
/// may be among the sources. Nothing need be aligned.
void reduce(const Reduction& reduction, Sources sources, std::byte* output, Sharing sharing,
            std::size_t count);

/// A position in a list, in elements.
struct ListPosition {
  const ByteList* list;
  std::size_t element;
};

/// reduce() with the output in a list. Source `own` is read from the list `input`, whatever its
/// pointer. The pointers in `sources` are used up.
void reduce_lists(const Reduction& reduction, std::span<const std::byte*> sources, std::size_t own,
                  ListPosition input, ListPosition output, Sharing sharing, std::size_t count);

}  // namespace roundel::cpu
