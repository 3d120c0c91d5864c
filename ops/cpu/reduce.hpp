// Elementwise reduction, scaling and conversion in one pass.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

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

/// reduce() for floats, and for the unscaled sum, minimum and maximum of integers, on the best
/// instruction set that this CPU has. Every instruction set gives the same bits, NaN payloads
/// aside.
void reduce_simd(const Reduction& reduction, Sources sources, std::byte* output, Sharing sharing,
                 std::size_t count);

/// The name of the instruction set in use.
const char* simd_target();

/// The instruction sets that both this CPU and the build support, best first.
std::vector<std::string_view> simd_targets();
/// Switches to simd_targets()[index]. It is for tests, and no other thread may be in a kernel.
void use_simd_target(std::size_t index);

}  // namespace roundel::cpu
