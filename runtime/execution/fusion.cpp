#include "runtime/execution/fusion.hpp"

#include <algorithm>

#include "runtime/submission/request.hpp"

namespace roundel {
namespace {

// Bounds the search when every part has, say, a scale factor of its own.
constexpr std::size_t kMostOpenBatches = 32;

/// A batch that later parts can still be added to.
struct OpenBatch {
  std::size_t index;
  Part sum;  // its first part, with the bytes of all its parts
};

}  // namespace

std::vector<Batch> fuse(std::span<const Part> parts, std::size_t threshold) {
  std::vector<Batch> batches;
  std::vector<OpenBatch> open;
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const Part& part = parts[index];
    const bool can_share = is_elementwise(part.kind) && part.reduction.combine != Combine::kAdasum;
    if (can_share && part.bytes < threshold && parts.size() > 1) {
      const auto match = std::find_if(open.begin(), open.end(), [&](const OpenBatch& batch) {
        return batch.sum.kind == part.kind && batch.sum.reduction == part.reduction &&
               batch.sum.root == part.root && batch.sum.fusion_key == part.fusion_key;
      });
      if (match != open.end() && match->sum.bytes + part.bytes <= threshold) {
        match->sum.bytes += part.bytes;
        batches[match->index].push_back(index);
        continue;
      }
      if (match != open.end()) open.erase(match);
      if (open.size() == kMostOpenBatches) open.erase(open.begin());
      open.push_back({batches.size(), part});
    }
    batches.push_back({index});
  }
  return batches;
}

}  // namespace roundel
