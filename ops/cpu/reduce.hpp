// Elementwise reduction, scaling and conversion in one pass.
#pragma once

#include <optional>
#include <span>

#include "ops/byte_list.hpp"
#include "ops/reduction.hpp"

namespace roundel::cpu {

using Sources = std::span<const std::byte* const>;

/// Options for a reduction whose sources other cores have written. A plain value.
struct Sharing {
  /// If not null, this receives a second copy of the output.
  std::byte* mirror = nullptr;
  /// A hint that this core will soon overwrite every source except the one at this index, so that
  /// their cache lines are worth prefetching for writing.
  std::optional<std::size_t> overwrites_all_but{};
};

/// Reduces `count` elements of each source, in the order given, into `output`. The output and the
/// mirror may be among the sources. Nothing need be aligned.
void reduce(const Reduction& reduction, Sources sources, std::byte* output, Sharing sharing,
            std::size_t count);

/// A position in a list, in elements.
struct ListPosition {
  const ByteList* list;
  std::size_t element;
};

/// Like reduce(), but writes to the list `output`, and reads source number `own` from the list
/// `input` instead of from its pointer. The pointers in `sources` are overwritten.
void reduce_lists(const Reduction& reduction, std::span<const std::byte*> sources, std::size_t own,
                  ListPosition input, ListPosition output, Sharing sharing, std::size_t count);

}  // namespace roundel::cpu
