#include "runtime/execution/fusion.hpp"

#include <algorithm>

namespace roundel {
namespace {

// Bounds the search when every part has, say, a scale factor of its own.
constexpr std::size_t kMostOpenBatches = 32;

}  // namespace

std::span<const Batch> Fuser::fuse(std::span<const Part> parts, std::size_t threshold) {
  std::size_t count = 0;
  open_.clear();
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const Part& part = parts[index];
    const bool can_share = part.reduction.combine != Combine::kAdasum;
    if (can_share && part.bytes < threshold && parts.size() > 1) {
      const auto match = std::find_if(open_.begin(), open_.end(), [&](const OpenBatch& batch) {
        return batch.sum.kind == part.kind && batch.sum.reduction == part.reduction &&
               batch.sum.root == part.root && batch.sum.fusion_key == part.fusion_key;
      });
      if (match != open_.end() && match->sum.bytes + part.bytes <= threshold) {
        match->sum.bytes += part.bytes;
        batches_[match->index].push_back(index);
        continue;
      }
      if (match != open_.end()) open_.erase(match);
      if (open_.size() == kMostOpenBatches) open_.erase(open_.begin());
      open_.push_back({count, part});
    }
    if (count == batches_.size()) batches_.emplace_back();
    batches_[count++].assign(1, index);
  }
  return {batches_.data(), count};
}

}  // namespace roundel
