// Runs the conformance suite on the CPU back ends, with threads as ranks.
#include <doctest/doctest.h>

#include <numeric>

#include "tests/ops/conformance/conformance.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

void conform(const std::vector<int>& hosts, const Environment& environment = tiny_chunks()) {
  std::vector<int> ranks(hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  run_ranks(hosts, environment, [&](Runtime& runtime) {
    check_conformance(runtime, {{0, ranks}}, 100 * hosts.size(), 50, hosts);
    check_same_bits_everywhere(runtime);
    if (ranks.size() > 1) check_large_averages(runtime);
  });
}

}  // namespace

TEST_CASE("conformance: one rank") { conform({0}); }

TEST_CASE("conformance: shared memory") {
  for (const std::size_t size : {2U, 3U, 4U, 8U}) conform(std::vector(size, 0));
  conform({0, 0, 0}, {});
}

TEST_CASE("conformance: messages") {
  conform({0, 1});
  conform({0, 1, 2}, {});
  conform({0, 1, 2, 3, 4});
  conform({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10});  // enough for an allgather to take the tree
}

TEST_CASE("conformance: shared memory and messages combined") {
  conform({0, 0, 2, 2});
  conform({0, 1, 1, 1}, {});
  conform({0, 1, 2, 0, 1, 2, 0});
  conform({0, 1, 2, 2, 2});  // ranks 0 and 1 have three rails in common
}

TEST_CASE("conformance: no cache and no fusion") {
  conform({0, 0, 0}, {{"ROUNDEL_CACHE_CAPACITY", "0"}, {"ROUNDEL_FUSION_THRESHOLD", "0"}});
}

TEST_CASE("conformance: overlapping process sets at once") {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1, 2}, {0, 0, 2}}) {
    run_ranks(hosts, tiny_chunks(), [&](Runtime& runtime) {
      std::map<int, std::vector<int>> sets{{0, {0, 1, 2}}};
      for (const std::vector<int>& ranks : {std::vector{0, 1}, {1, 2}, {0, 2}}) {
        sets[runtime.add_process_set(ranks)] = ranks;
      }
      check_conformance(runtime, sets, 7, 40, hosts);
    });
  }
}

}  // namespace roundel::test
