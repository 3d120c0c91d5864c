#include <csignal>
#include <set>

#include "launcher/job/conclusion.hpp"
#include "launcher/job/lobby.hpp"
#include "launcher/job/roster.hpp"
#include "launcher/rank/setting.hpp"
#include "launcher/rank/signal_relay.hpp"
#include "launcher/system/network.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

Roster three_joined_ranks() {
  Roster roster({{"a", 2}, {"b", 1}});
  for (const int rank : {0, 1, 2}) roster.reach(rank, Milestone::kInitialized);
  return roster;
}

std::string blamed(const Roster& roster) {
  return roster.first_failure().value_or(Failure()).message;
}

/// Two NUMA nodes of four cores, where CPU n + 8 is the sibling of CPU n.
Resources eight_cores() {
  Resources resources{{}, 8, true, {}, {}, {}};
  for (int core = 0; core < 8; ++core) resources.cores.push_back({core / 4, {core, core + 8}});
  return resources;
}

RankSetting settled(int place, int ranks, const Start& start = {},
                    const Resources& resources = eight_cores(), const Environment& own = {}) {
  return settle_rank(start, {.local_rank = place, .local_size = ranks}, resources, own);
}

std::string threads_of(const RankSetting& setting) {
  return setting.environment.at("OMP_NUM_THREADS");
}

}  // namespace

TEST_CASE("the rank that left first is blamed, though it is the last to exit") {
  Roster roster = three_joined_ranks();
  roster.reach(2, Milestone::kLeaving);
  roster.exit(0, {{1, 0}});
  CHECK(roster.is_blame_open());
  roster.dismiss();
  roster.exit(1, {{0, SIGTERM}});
  SUBCASE("it fails") {
    roster.exit(2, {{7, 0}});
    CHECK(blamed(roster) == "rank 2 on b exited with status 7");
  }
  SUBCASE("it had finished, and we end it") {
    roster.exit(2, {{0, SIGTERM}});
    CHECK(blamed(roster) == "rank 0 on a exited with status 1");
  }
  CHECK(!roster.is_blame_open());
}

TEST_CASE("a rank that was let down is not blamed, though all its news comes first") {
  Roster roster = three_joined_ranks();
  for (const int rank : {0, 1}) {
    roster.reach(rank, Milestone::kPeerFailed);
    roster.reach(rank, Milestone::kLeaving);
    roster.exit(rank, {{1, 0}});
  }
  CHECK(roster.is_blame_open());
  roster.reach(2, Milestone::kLeaving);
  roster.reach(2, Milestone::kPeerFailed);  // by those who have followed it
  roster.exit(2, {{7, 0}});
  CHECK(blamed(roster) == "rank 2 on b exited with status 7");
}

TEST_CASE("the exit status is the first failure's, or the ranks' answer to a signal") {
  Ending ending;
  ending.has_started = true;
  ending.clues = {"", "clue"};
  CHECK(conclude(ending).lines.empty());
  ending.driver_status = 5;
  CHECK(conclude(ending).status == 5);
  ending.failure = Failure{0, 7, "failure", true};
  CHECK(conclude(ending).status == 7);
  CHECK(conclude(ending).lines == Words{"clue", "failure"});
  ending.failure->is_ranks_own = false;
  CHECK(conclude(ending).status == 5);
  ending.signal = SIGTERM;
  CHECK(conclude(ending).status == 7);
  ending.failure.reset();
  CHECK(conclude(ending).status == 0);
  ending.was_killing_needed = true;
  CHECK(conclude(ending).status == 143);
}

TEST_CASE("copies of a signal become one, and none if the rank has had it directly") {
  SignalRelay relay;
  Time time{};
  for (const int number : {SIGUSR1, SIGUSR1, SIGTERM}) relay.request(number, time);
  CHECK(relay.take_due(time).empty());
  relay.note_delivery(SIGTERM, time);
  CHECK(relay.take_due(time = relay.next_due()) == std::vector{SIGUSR1});
  relay.request(SIGUSR1, time);
  CHECK(relay.next_due() == kNever);
  for (const int number : {SIGUSR1, SIGTERM}) relay.request(number, time += SignalRelay::kEcho);
  CHECK(relay.take_due(kNever) == std::vector{SIGUSR1});
}

TEST_CASE("a rank that has shut down and started again has not left") {
  Roster roster = three_joined_ranks();
  for (const Milestone step : {Milestone::kLeaving, Milestone::kInInit, Milestone::kInitialized}) {
    roster.reach(1, step);
  }
  roster.lose(2);
  CHECK(!roster.is_blame_open());
  roster.exit(1, {{1, 0}});
  CHECK(blamed(roster).starts_with("rank 2 on b is lost"));
}

TEST_CASE("a rank that never calls init() is a fault only if another does") {
  Roster roster({{"a", 2}, {"b", 1}});
  roster.exit(1, {});
  CHECK(!roster.first_failure());
  roster.reach(0, Milestone::kInInit);
  CHECK(blamed(roster) == "rank 1 on a ended without calling init(), where others wait for it");
  CHECK(roster.latecomers() ==
        "init() is waiting for ranks 1-2 on a, b, where it has not been called");
}

TEST_CASE("ranks share whole cores, and their threads match") {
  CHECK(settled(1, 2).cpus == Cpus{4, 5, 6, 7, 12, 13, 14, 15});
  CHECK(threads_of(settled(1, 2)) == "4");
  for (int ranks = 1; ranks <= 8; ++ranks) {
    std::multiset<int> all;
    for (int place = 0; place < ranks; ++place) {
      const RankSetting setting = settled(place, ranks);
      CHECK(std::stoul(threads_of(setting)) <= setting.cpus.size() / 2);
      all.insert(setting.cpus.begin(), setting.cpus.end());
    }
    CHECK(all.size() == 16);
    CHECK(std::set(all.begin(), all.end()).size() == 16);
  }
  CHECK(settled(0, 9).cpus.empty());
  CHECK(threads_of(settled(0, 9)) == "1");
  CHECK(threads_of(settled(0, 2, {}, eight_cores(), {{"OMP_NUM_THREADS", "7"}})) == "7");
}

TEST_CASE("threads keep to a container's quota, a scheduler's share and the user's binding") {
  Resources resources = eight_cores();
  resources.quota = 6;
  CHECK(threads_of(settled(0, 2, {}, resources)) == "3");
  Start start;
  start.allotted_cpus = 4;
  CHECK(threads_of(settled(0, 2, start)) == "2");
  start = {};
  start.shares_cores = false;
  resources = eight_cores();
  resources.cores.resize(2);
  resources.is_whole_host = false;
  CHECK(settled(0, 2, start, resources).cpus.empty());
  CHECK(threads_of(settled(0, 2, start, resources)) == "2");
}

TEST_CASE("--gpus counts among the GPUs that are visible") {
  CHECK(select_gpus({0, 2}, {"4", "5", "GPU-ab"}) == "4,GPU-ab");
  CHECK_REFUSED(select_gpus({4}, {"4", "5"}), "counts the visible GPUs from 0");
}

TEST_CASE("only a caller that knows the secret gets past the lobby") {
  Lobby lobby({}, true);
  std::vector<Connection> callers;
  for (const std::string& secret : {lobby.invitation().greeting, std::string(),
                                    std::string(9999, 'x'), lobby.invitation().secret}) {
    Hello hello;
    hello.rank = static_cast<int>(callers.size());
    callers.emplace_back(start_connecting(kLoopback, lobby.invitation().port));
    callers.back().send(MessageKind::kSecret, secret);
    callers.back().send(MessageKind::kHello, hello.encode());
  }
  std::vector<int> admitted;
  const Lobby::Admit admit = [&](const Connection& /*connection*/, const Hello& hello) {
    admitted.push_back(hello.rank);
  };
  for (bool is_busy = true; is_busy;) {
    Poll poll;
    lobby.watch(poll, admit);
    is_busy = poll.wait_until(now() + std::chrono::milliseconds(admitted.empty() ? 10'000 : 50));
  }
  CHECK(admitted == std::vector{3});
}

}  // namespace roundel::launcher
