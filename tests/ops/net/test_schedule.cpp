// The schedules between hosts, for every number of members up to some tens and a few larger ones.
// Each is played on strings that spell out the additions.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <map>
#include <optional>

#include "ops/net/schedule.hpp"

namespace roundel::test {
namespace {

using net::Schedule;
using net::Step;
using Parts = std::vector<std::string>;  // a member's value of each part; empty if it has none

std::string spelled_sum(std::size_t first, std::size_t count) {  // NOLINT(misc-no-recursion)
  if (count == 1) return std::to_string(first);
  const std::size_t half = count - count / 2;
  return fmt::format("({}+{})", spelled_sum(first, half), spelled_sum(first + half, count - half));
}

/// The members of a group, which take their steps level by level.
struct Players {
  Players(std::size_t members, std::size_t halvings, std::optional<std::size_t> root = {})
      : values(members, Parts(members)), parts_sent(members), reduces(!root) {
    for (std::size_t me = 0; me < members; ++me) {
      if (!root || me == root) values[me].assign(members, std::to_string(me));
      Schedule steps = net::joining_steps(members, me, halvings);
      for (const Step& step : net::gathering_steps(members, me, halvings)) steps.push_back(step);
      if (root) net::keep_what_spreads_from(*root, steps);
      for (const Step& step : steps) {
        const auto level = static_cast<int>(step.level);
        turns[{step.gathers, step.gathers ? -level : level}].emplace_back(me, step);
      }
    }
  }

  /// Takes the joining or the gathering steps. Returns whether every message had its receive.
  bool play(bool gathering) {
    bool matches = true;
    for (const auto& [turn, steps] : turns) {
      if (turn.first != gathering) continue;
      std::map<std::array<std::size_t, 4>, Parts> wire;
      for (const auto& [me, step] : steps) {
        for (const auto& [peer, parts] : step.sends) {
          wire[{me, peer, parts.begin, parts.end}] = values[me];
          parts_sent[me] += parts.size();
        }
      }
      for (const auto& [me, step] : steps) {
        for (const auto& [peer, parts] : step.receives) {
          const auto message = wire.extract({peer, me, parts.begin, parts.end});
          if (message.empty()) return false;
          for (std::size_t part = parts.begin; part < parts.end; ++part) {
            take(values[me][part], message.mapped()[part], step);
          }
        }
      }
      matches = matches && wire.empty();
    }
    return matches;
  }

  void take(std::string& own, const std::string& theirs, const Step& step) const {
    if (!reduces) {
      own += theirs;  // so that a part which comes twice shows
    } else if (step.gathers) {
      own = theirs;
    } else {
      const bool is_first = step.own_half.begin < step.other_half.begin;
      own = fmt::format("({}+{})", is_first ? own : theirs, is_first ? theirs : own);
    }
  }

  std::vector<Parts> values;
  std::vector<std::size_t> parts_sent;
  bool reduces;
  std::map<std::pair<bool, int>, std::vector<std::pair<std::size_t, Step>>> turns;
};

}  // namespace

TEST_CASE("any mix of halving and doubling adds in one order, and broadcasts each part once") {
  for (const std::size_t members : {2U, 3U, 4U, 5U, 6U, 7U, 8U, 9U, 11U, 13U, 17U, 23U, 31U}) {
    const auto levels = static_cast<std::size_t>(std::ceil(std::log2(members)));
    for (std::size_t halvings = 0; halvings <= levels; ++halvings) {
      INFO(members, " members, ", halvings, " halvings");
      Players sum(members, halvings);
      CHECK(sum.turns.size() == levels + halvings);
      CHECK((sum.play(false) && sum.play(true)));
      CHECK(sum.values == std::vector(members, Parts(members, spelled_sum(0, members))));

      const std::size_t root = (members - 1) * halvings / levels;
      Players copy(members, halvings, root);
      CHECK((copy.play(false) && copy.play(true)));
      CHECK(copy.values == std::vector(members, Parts(members, std::to_string(root))));
    }
  }
}

TEST_CASE("a reduce-scatter sends no part twice, whatever the number of members") {
  for (const std::size_t members : {2U, 3U, 5U, 6U, 13U, 16U, 47U}) {
    INFO(members, " members");
    Players sum(members, net::levels_for(members));
    REQUIRE(sum.play(false));
    CHECK(sum.parts_sent == std::vector(members, members - 1));
    for (std::size_t part = 0; part < members; ++part) {
      CHECK(sum.values[net::owner_of(part, members)][part] == spelled_sum(0, members));
    }
  }
}

TEST_CASE("a small allreduce takes the fewest steps, and a large one sends the fewest bytes") {
  constexpr std::size_t kChunk = std::size_t{4} << 20;
  const auto choice = [](std::size_t bytes, std::size_t members) {
    return net::choose_algorithm(net::Collective::kAllreduce, {bytes}, members, kChunk);
  };
  CHECK(choice(4, 1024).halvings == 0);
  CHECK(choice(4, 1024).slices == 1);
  for (const std::size_t members : {9U, 13U, 1024U, 4600U}) {
    const std::size_t bytes = std::size_t{64} << 20;
    const net::Algorithm large = choice(bytes, members);
    std::size_t parts = 0;
    for (const auto make : {net::joining_steps, net::gathering_steps}) {
      for (const Step& step : make(members, members - 1, large.halvings)) {
        CHECK(step.sends.size() <= 2);
        for (const Step::Message& message : step.sends) parts += message.parts.size();
      }
    }
    CHECK(static_cast<double>(parts) <= 1.1 * 2 * static_cast<double>(members - 1));
    CHECK(bytes / large.slices <= kChunk / 4);
  }
}

}  // namespace roundel::test
