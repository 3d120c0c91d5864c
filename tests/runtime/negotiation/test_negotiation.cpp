// The negotiation protocol and its cache, without threads or a transport.
#include <doctest/doctest.h>

#include <algorithm>
#include <functional>
#include <random>
#include <set>

#include "runtime/negotiation/negotiator.hpp"

namespace roundel::test {
namespace {

using Titles = std::vector<std::string>;

/// The negotiators of a whole process set, whose ballots are merged by a loop.
class SimulatedGroup {
 public:
  SimulatedGroup(int size, std::size_t capacity) {
    for (int rank = 0; rank < size; ++rank) members_.emplace_back(rank, size, capacity);
  }

  void add(std::size_t rank, std::string key, const std::string& signature = "same") {
    members_[rank].add(std::make_shared<Proposal>(
        Proposal{Kind::kAllreduce, std::move(key), std::string(1, '\0') + signature}));
  }
  void join(std::size_t rank) {
    members_[rank].add(std::make_shared<Proposal>(Proposal{Kind::kJoin, {}, {}}));
  }
  [[nodiscard]] int last_to_join() const { return members_[0].last_to_join(); }
  [[nodiscard]] bool has_pending() const {
    return std::any_of(members_.begin(), members_.end(), std::mem_fn(&Negotiator::has_pending));
  }
  void add_everywhere(const std::string& key, const std::string& signature = "same") {
    for (std::size_t rank = 0; rank < members_.size(); ++rank) add(rank, key, signature);
  }

  /// Runs rounds while anybody has news, and returns what became ready.
  Titles settle() {
    Titles ready;
    rounds = announcements = longest_ballot = 0;
    disagreements.clear();
    while (std::any_of(members_.begin(), members_.end(), std::mem_fn(&Negotiator::has_news))) {
      const Titles titles = round();
      ready.insert(ready.end(), titles.begin(), titles.end());
    }
    return ready;
  }

  std::size_t rounds = 0;
  std::size_t announcements = 0;
  std::size_t longest_ballot = 0;
  std::vector<RanksByValue> disagreements;

 private:
  Titles round() {
    Ballot total;
    members_[0].cast(total);
    for (std::size_t rank = 1; rank < members_.size(); ++rank) {
      Ballot ballot;
      members_[rank].cast(ballot);
      std::string bytes;
      ballot.encode(bytes);
      total.merge(bytes);
    }
    std::string bytes;
    total.encode(bytes);
    longest_ballot = std::max(longest_ballot, bytes.size());
    announcements += total.announced.by_key.size();
    ++rounds;

    std::set<Titles> opinions;
    for (Negotiator& member : members_) {
      std::vector<Verdict> verdicts;
      member.tally(total, verdicts);
      Titles titles;
      for (const Verdict& verdict : verdicts) {
        titles.push_back(verdict.proposal->title());
        if (&member == members_.data() && !verdict.disagreement.empty()) {
          disagreements.push_back(verdict.disagreement);
        }
      }
      opinions.insert(titles);
    }
    REQUIRE(opinions.size() == 1);
    return *opinions.begin();
  }

  std::vector<Negotiator> members_;
};

}  // namespace

TEST_CASE("with thousands of ranks, a known step takes one round and as few bytes as with two") {
  std::set<std::size_t> ballot_sizes;
  for (const int size : {2, 3000}) {
    SimulatedGroup group(size, 64);
    for (int step = 0; step < 2; ++step) {
      for (int tensor = 0; tensor < 20; ++tensor) group.add_everywhere(std::to_string(tensor));
      group.add_everywhere("");
      CHECK(group.settle().size() == 21);
      CHECK(group.announcements == (step == 0 ? 21 : 0));
    }
    CHECK(group.rounds == 1);
    ballot_sizes.insert(group.longest_ballot);
  }
  CHECK(ballot_sizes.size() == 1);
}

TEST_CASE("an operation that some ranks lack holds up no other, and causes no more rounds") {
  SimulatedGroup group(3, 8);
  group.add(0, "late");
  group.add(1, "late");
  group.add_everywhere("prompt");
  CHECK(group.settle() == Titles{"prompt"});
  CHECK(group.rounds == 1);
  group.add(2, "late");
  CHECK(group.settle() == Titles{"late"});
}

TEST_CASE("unnamed operations of alternating shapes all come from the cache") {
  SimulatedGroup group(2, 8);
  for (int call = 0; call < 21; ++call) {
    group.add_everywhere("", std::to_string(call % 3));
    CHECK(group.settle() == Titles{"unnamed allreduce #" + std::to_string(call + 1)});
    CHECK(group.announcements == (call < 3 ? 1 : 0));
  }
}

TEST_CASE("a loop that is too long for the cache still hits it, and a new loop takes it over") {
  SimulatedGroup group(2, 100);
  const auto announcements_after = [&](int steps, const std::string& prefix, int operations) {
    std::size_t last = 0;
    for (int step = 0; step < steps; ++step) {
      last = 0;
      for (int index = 0; index < operations; ++index) {
        group.add_everywhere(prefix + std::to_string(index));
        group.settle();
        last += group.announcements;
      }
    }
    return last;
  };
  CHECK(announcements_after(5, "long", 200) < 130);
  CHECK(announcements_after(200, "short", 20) == 0);
}

TEST_CASE("the cache is bounded in bytes too") {
  OperationCache cache(1000);
  const std::string signature(OperationCache::kMostBytes / 4, 's');
  for (const char* key : {"a", "b", "c", "d", "e"}) cache.insert(key, signature);
  CHECK(cache.find("e") == kNotCached);
  REQUIRE(cache.victim() == cache.find("a"));
  cache.erase(cache.victim());
  cache.insert("e", signature);
  CHECK(cache.find("e") != kNotCached);
}

TEST_CASE("a disagreement is found even when the cache knows the operation") {
  for (const char* key : {"named", ""}) {
    SimulatedGroup group(4, 8);
    for (const char* signature : {"b", "a"}) {
      group.add_everywhere(key, signature);
      group.settle();
    }
    for (const std::size_t rank : {0U, 1U, 3U}) group.add(rank, key, "a");
    CHECK(group.settle().empty());
    group.add(2, key, "b");
    CHECK(group.settle().size() == 1);
    REQUIRE(group.disagreements.size() == 1);
    CHECK(group.disagreements[0].begin()->second.describe() == "ranks 0-1, 3");
    CHECK(group.disagreements[0].rbegin()->second.describe() == "rank 2");
  }
}

TEST_CASE("more operations than a ballot holds all become ready") {
  SimulatedGroup group(2, 16);
  for (int index = 0; index < 3000; ++index) {
    group.add(0, std::to_string(index));
    group.add(1, std::to_string(2999 - index));
    group.add_everywhere("");
  }
  const Titles ready = group.settle();
  CHECK(std::set(ready.begin(), ready.end()).size() == 6000);
}

TEST_CASE("in any order and with any cache, an operation is ready exactly when all ranks have it") {
  for (const std::size_t capacity : {0U, 1U, 3U, 64U}) {
    constexpr std::size_t kRanks = 4;
    std::mt19937 random(static_cast<unsigned>(capacity));
    SimulatedGroup group(kRanks, capacity);
    std::map<std::string, std::set<std::size_t>> holders;
    std::map<std::string, std::size_t> uses;
    for (int step = 0; step < 3000; ++step) {
      std::set<std::string> complete;
      for (int adds = 0; adds < 3; ++adds) {
        const std::string key = std::to_string(random() % 8);
        const std::size_t rank = random() % kRanks;
        // The signature changes now and then, as a last batch's shape does.
        if (holders[key].insert(rank).second) group.add(rank, key, std::to_string(uses[key] / 5));
        if (holders[key].size() == kRanks) complete.insert(key);
      }
      const Titles ready = group.settle();
      REQUIRE(std::set(ready.begin(), ready.end()) == complete);
      REQUIRE(group.disagreements.empty());
      for (const std::string& key : complete) {
        holders.erase(key);
        ++uses[key];
      }
    }
  }
}

TEST_CASE("with joins at any moment, an operation is ready once each rank has it or has joined") {
  for (const std::size_t capacity : {0U, 3U, 64U}) {
    constexpr std::size_t kRanks = 4;
    using Ranks = std::set<std::size_t>;
    std::mt19937 random(static_cast<unsigned>(capacity));
    SimulatedGroup group(kRanks, capacity);
    std::map<std::string, Ranks> holders;
    std::array<int, kRanks> unnamed{};
    Ranks joined;
    for (int step = 0; step < 3000; ++step) {
      Ranks joining;
      for (int moves = 0; moves < 3; ++moves) {
        const std::size_t rank = random() % kRanks;
        const std::size_t move = random() % 24;
        if (joined.contains(rank)) continue;
        if (move == 0) {
          group.join(rank);
          joined.insert(rank);
          joining.insert(rank);
        } else if (move < 8) {
          group.add(rank, "");
          holders["unnamed allreduce #" + std::to_string(++unnamed[rank])].insert(rank);
        } else if (holders[std::to_string(move % 5)].insert(rank).second) {
          group.add(rank, std::to_string(move % 5));
        }
      }
      std::set<std::string> complete;
      std::erase_if(holders, [&](auto entry) {
        entry.second.insert(joined.begin(), joined.end());
        return entry.second.size() == kRanks && complete.insert(entry.first).second;
      });
      const Titles ready = group.settle();
      if (joined.size() == kRanks) {
        REQUIRE(ready.back() == "join");
        REQUIRE(group.last_to_join() == *joining.rbegin());
        REQUIRE(!group.has_pending());
        complete.insert("join");
        joined = {};
        unnamed = {};
      }
      REQUIRE(std::multiset(ready.begin(), ready.end()) ==
              std::multiset(complete.begin(), complete.end()));
    }
  }
}

TEST_CASE("a join waits behind more operations than a ballot holds") {
  SimulatedGroup group(2, 16);
  for (int index = 0; index < 3000; ++index) group.add(0, "");
  group.join(0);
  group.join(1);
  const Titles ready = group.settle();
  CHECK(ready.size() == 3001);
  CHECK(ready.back() == "join");
}

TEST_CASE("RankSet::without() is the difference of two sets") {
  std::mt19937 random(0);
  for (int trial = 0; trial < 200; ++trial) {
    std::array<RankSet, 3> sets;  // two, and their difference
    for (int rank = 0; rank < 12; ++rank) {
      const bool in_first = random() % 3 != 0;
      const bool in_second = random() % 2 != 0;
      if (in_first) sets[0].merge(RankSet(rank));
      if (in_second) sets[1].merge(RankSet(rank));
      if (in_first && !in_second) sets[2].merge(RankSet(rank));
      REQUIRE(sets[0].contains(rank) == in_first);
    }
    REQUIRE(sets[0].without(sets[1]).describe() == sets[2].describe());
  }
}

TEST_CASE("a ballot that is cut short is refused") {
  Ballot ballot;
  ballot.announced.add("key", "signature", RankSet(1));
  std::string bytes;
  ballot.encode(bytes);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK_THROWS_AS(Ballot().merge(bytes.substr(0, size)), CollectiveError);
  }
}

}  // namespace roundel::test
