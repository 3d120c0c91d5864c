// Tensor fusion: divides the ready tensors into batches, each of which is one call of a back end.
#pragma once

#include <span>
#include <vector>

#include "ops/reduction.hpp"
#include "runtime/submission/proposal.hpp"

namespace roundel {

/// The unit of fusion: one tensor, or all the tensors of an operation that has them by peer. It
/// must be the same on every rank.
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

/// Divides parts into batches. It keeps its lists between calls, so that it seldom allocates. One
/// thread at a time.
class Fuser {
 public:
  /// Parts of one kind, with the same arithmetic and root, share a batch of at most `threshold`
  /// bytes. A larger part, and each tensor of an Adasum, is a batch by itself. Batches are in the
  /// order of their first parts, and last until the next call. They depend on the arguments alone,
  /// so ranks that agree on the parts agree on the batches.
  std::span<const Batch> fuse(std::span<const Part> parts, std::size_t threshold);

 private:
  /// A batch that later parts can still be added to.
  struct OpenBatch {
    std::size_t index;
    Part sum;  // its first part, with the bytes of all its parts
  };

  std::vector<Batch> batches_;
  std::vector<OpenBatch> open_;
};

}  // namespace roundel
