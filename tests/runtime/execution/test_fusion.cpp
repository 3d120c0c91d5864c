// How ready tensors are fused into batches.
#include <doctest/doctest.h>

#include "runtime/execution/fusion.hpp"

namespace roundel::test {
namespace {

using Batches = std::vector<Batch>;

Part sum(std::size_t bytes, DType dtype = DType::kFloat32) {
  return {Kind::kAllreduce, {dtype, dtype}, 0, bytes};
}

Batches fuse(const std::vector<Part>& parts, std::size_t threshold) {
  static Fuser fuser;  // shared, so that each call follows one with other batches
  const std::span<const Batch> batches = fuser.fuse(parts, threshold);
  return {batches.begin(), batches.end()};
}

}  // namespace

TEST_CASE("matching parts fuse even with others between them") {
  Part scaled = sum(4);
  scaled.reduction.postscale = 2;
  const std::vector<Part> parts{sum(4),
                                sum(4, DType::kInt32),
                                {Kind::kBroadcast, {}, 0, 4},
                                {Kind::kBroadcast, {}, 1, 4},
                                {Kind::kAllgather, {}, 0, 4},
                                {Kind::kAllgather, {}, 0, 4},
                                scaled,
                                sum(4),
                                {Kind::kBroadcast, {}, 0, 4}};
  CHECK(fuse(parts, 100) == Batches{{0, 7}, {1}, {2, 8}, {3}, {4, 5}, {6}});
}

TEST_CASE("a batch stops at the threshold, and a larger part goes alone") {
  const std::vector<Part> parts{sum(60), sum(500), sum(40), sum(4), sum(4)};
  CHECK(fuse(parts, 100) == Batches{{0, 2}, {1}, {3, 4}});
  CHECK(fuse(parts, 0) == Batches{{0}, {1}, {2}, {3}, {4}});
}

}  // namespace roundel::test
