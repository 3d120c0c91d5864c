// The global order of NCCL launches across process sets.
#include <doctest/doctest.h>

#include <random>

#include "runtime/gpu/launch_order.hpp"

namespace roundel::test {
namespace {

constexpr int kRanks = 5;
constexpr int kLaunchesPerSet = 20;

/// Makes the ranks' calls of LaunchOrder in a random order, and returns each rank's launches as
/// (set, number).
std::vector<std::vector<std::pair<int, int>>> launches_of(const std::vector<std::vector<int>>& sets,
                                                          std::mt19937& random) {
  struct Member {
    int proposed = 0;
    int settled = 0;
    int launched = 0;
    bool has_idle_proposal = false;
  };
  std::vector<LaunchOrder> orders(kRanks);
  std::vector<std::vector<std::pair<int, int>>> launches(kRanks);
  std::map<int, std::map<int, Member>> members;             // by set, then rank
  std::map<std::pair<int, int>, LaunchOrder::Time> latest;  // by set and number
  for (int move = 0; move < 20'000; ++move) {
    const auto set = static_cast<int>(random() % sets.size());
    const int rank = sets[set][random() % sets[set].size()];
    Member& me = members[set][rank];
    const auto all_have = [&](int Member::*count, int least) {
      return std::all_of(sets[set].begin(), sets[set].end(),
                         [&](int other) { return members[set][other].*count >= least; });
    };
    const bool has_no_proposal = me.proposed == me.launched;
    if (has_no_proposal && random() % 4 == 0) {
      // A proposal on a ballot, in a round that turns out to launch nothing.
      me.has_idle_proposal = !me.has_idle_proposal;
      me.has_idle_proposal ? void(orders[rank].propose(set)) : orders[rank].withdraw(set);
    } else if (me.proposed < kLaunchesPerSet && all_have(&Member::launched, me.proposed)) {
      LaunchOrder::Time& time = latest[{set, ++me.proposed}];
      time = std::max(time, orders[rank].propose(set));
    } else if (me.settled < me.proposed && all_have(&Member::proposed, me.proposed)) {
      orders[rank].settle(set, latest[{set, ++me.settled}]);
    } else if (orders[rank].is_due(set)) {
      orders[rank].finish(set);
      launches[rank].emplace_back(set, ++me.launched);
    }
  }
  return launches;
}

}  // namespace

TEST_CASE("the ranks' orders of launches are parts of one order, and none is left waiting") {
  const std::vector<std::vector<int>> sets{{0, 1, 2, 3, 4}, {0, 1}, {1, 2}, {0, 2}, {2, 3, 4}, {4}};
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    auto launches = launches_of(sets, random);
    // Run them as NCCL would: a launch ends only once it is first on every member.
    std::size_t ended = 0;
    for (std::size_t sweep = 0; sweep < sets.size() * kLaunchesPerSet; ++sweep) {
      for (int set = 0; set < std::ssize(sets); ++set) {
        const auto is_first = [&](int rank) {
          return !launches[rank].empty() && launches[rank].front().first == set;
        };
        if (!std::all_of(sets[set].begin(), sets[set].end(), is_first)) continue;
        for (const int rank : sets[set]) launches[rank].erase(launches[rank].begin());
        ++ended;
      }
    }
    CHECK_MESSAGE(ended == sets.size() * kLaunchesPerSet, "seed ", seed);
  }
}

}  // namespace roundel::test
