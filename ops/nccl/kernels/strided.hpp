// The kernel that copies between two layouts of one shape.
#pragma once

#include "ops/nccl/kernels/grid.hpp"

namespace roundel::gpu {

/// The strided kernel's only parameter: the two arrays and their layouts. A plain value.
struct StridedCopy {
  /// One dimension of the copy. Strides count words of `word_size` bytes.
  struct Dimension {
    std::int64_t extent;
    std::int64_t from_stride;
    std::int64_t to_stride;
  };

  /// Enough for any tensor, since dimensions of extent 1 are left out.
  static constexpr std::uint32_t kMostDimensions = 64;
  static constexpr std::int64_t kMostBlocks = 1 << 16;

  const void* from = nullptr;
  void* to = nullptr;
  std::int64_t count = 1;  // of words
  std::int64_t threads = kBlockThreads;
  std::uint32_t word_size = 1;
  std::uint32_t size = 0;
  /// Innermost first.
  Dimension dimensions[kMostDimensions] = {};  // NOLINT(modernize-avoid-c-arrays): device code

  void add(const Dimension& outer) {
    if (outer.extent == 1) return;
    dimensions[size++] = outer;
    count *= outer.extent;
    threads = count < kMostBlocks * kBlockThreads
                  ? (count + kBlockThreads - 1) / kBlockThreads * kBlockThreads
                  : kMostBlocks * kBlockThreads;
  }

  [[nodiscard]] std::uint32_t blocks() const {
    return static_cast<std::uint32_t>(threads / kBlockThreads);
  }

  ROUNDEL_HOST_DEVICE void run(std::uint32_t block, std::uint32_t thread) const {
    for (std::int64_t index = block * kBlockThreads + thread; index < count; index += threads) {
      std::int64_t source = 0;
      std::int64_t destination = 0;
      std::int64_t rest = index;
      for (std::uint32_t dim = 0; dim < size; ++dim) {
        const std::int64_t position = rest % dimensions[dim].extent;
        rest /= dimensions[dim].extent;
        source += position * dimensions[dim].from_stride;
        destination += position * dimensions[dim].to_stride;
      }
      with_word(word_size, [&](auto word) {
        using Word = decltype(word);
        static_cast<Word*>(to)[destination] = static_cast<const Word*>(from)[source];
      });
    }
  }
};

static_assert(sizeof(StridedCopy) <= kMostParameterBytes);

}  // namespace roundel::gpu
