// Groups ready tensors into batches.
#pragma once

#include <span>
#include <vector>

#include "ops/reduction.hpp"
#include "runtime/submission/proposal.hpp"

namespace roundel {

/// One tensor of an allreduce or a broadcast, or the whole of any other operation.
struct Part {
  Kind kind = Kind::kBarrier;
  Reduction reduction;  // the default unless it reduces
  int root = 0;
  std::size_t bytes = 0;
  /// Parts fuse only if this is equal.
  std::size_t group = 0;
};

/// The indices of the parts that travel together.
using Batch = std::vector<std::size_t>;

/// Allreduces with the same arithmetic, and broadcasts from the same root, share a batch of at
/// most `threshold` bytes. Anything else, anything larger, and each tensor of an Adasum goes alone.
/// Batches are in the order of their first parts. A pure function, so ranks that agree on the parts
/// agree on the batches.
std::vector<Batch> fuse(std::span<const Part> parts, std::size_t threshold);

}  // namespace roundel
