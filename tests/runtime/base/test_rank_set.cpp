// RankSet, against plain lists of ranks.
#include <doctest/doctest.h>

#include <algorithm>
#include <random>

#include "runtime/base/rank_set.hpp"

namespace roundel::test {

TEST_CASE("a RankSet is the same in whatever order and pieces it is merged") {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    RankSet merged;
    std::vector<int> expected;
    for (int piece = 0; piece < 6; ++piece) {
      std::vector<int> ranks;
      const int first = static_cast<int>(random() % 30);
      for (int rank = first; rank < first + piece * 2; ++rank) {
        if (random() % 3 != 0) ranks.push_back(rank);
      }
      merged.merge(RankSet::of(ranks));
      std::vector<int> both;
      std::ranges::set_union(expected, ranks, std::back_inserter(both));
      expected = both;
      REQUIRE(merged.describe() == RankSet::of(expected).describe());
    }
  }
}

TEST_CASE("a RankSet of many runs is described in a line or two") {
  RankSet even;
  for (int rank = 0; rank < 64; rank += 2) even.merge(RankSet(rank));
  CHECK(even.describe().ends_with(" 60, 62"));
  even.merge(RankSet::of({64, 70, 71}));
  CHECK(even.describe().ends_with(" 60, 62 and 3 more"));
}

}  // namespace roundel::test
