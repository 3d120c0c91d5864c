// Tensor fusion: divides the ready tensors into batches, each of which is one call of a back end.
#pragma once

#include <span>
#include <vector>

#include "ops/reduction.hpp"
#include "runtime/submission/proposal.hpp"

namespace roundel {

/// The unit of fusion: one tensor of an allreduce or a broadcast, or the whole of any other
/// operation.
struct Part {
  Kind kind = Kind::kBarrier;
  Reduction reduction;  // the default unless it reduces
  int root = 0;
  std::size_t bytes = 0;
  /// Parts fuse only if this is equal. It keeps a grouped call's tensors apart from all others.
  std::size_t fusion_key = 0;
};

/// The indices of the parts that are fused into one call.
using Batch = std::vector<std::size_t>;

/// Divides the parts into batches. Allreduces with the same arithmetic, and broadcasts from the
/// same root, share a batch of at most `threshold` bytes. Any other part, any larger part and each
/// tensor of an Adasum is a batch by itself. Batches are in the order of their first parts. It is a
/// pure function, so ranks that agree on the parts agree on the batches.
std::vector<Batch> fuse(std::span<const Part> parts, std::size_t threshold);

}  // namespace roundel
