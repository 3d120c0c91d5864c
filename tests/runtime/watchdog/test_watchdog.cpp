// The watchdog: its diagnoses, its messages on a simulated clock, and whole ranks that hang.
#include <doctest/doctest.h>

#include <latch>
#include <utility>

#include "runtime/watchdog/diagnosis.hpp"
#include "tests/runtime/watchdog/simulated_job.hpp"
#include "tests/support/gpu_world.hpp"

namespace roundel::watchdog {
namespace {

using namespace std::chrono_literals;
using doctest::Contains;

doctest::String cause_of(Status::PendingOperation first, Status::PendingOperation second) {
  const Statuses both{{0, waiting_for(std::move(first), shared({0, 1}))},
                      {1, waiting_for(std::move(second), shared({0, 1}))}};
  const std::string text = explain_deadlock(both, RankSet::of({0, 1}));
  return text.substr(text.find("Likely cause")).c_str();
}

}  // namespace

TEST_CASE("a deadlock is of ranks that stay blocked, and need nobody who may move") {
  Status::PendingOperation in_pair = named("a");
  in_pair.set = 1;
  Statuses now{{0, waiting_for(named("x"), shared({0, 1, 2, 3}))},
               {1, waiting_for(in_pair, shared({1, 2}))},
               {2, waiting_for(in_pair, shared({1, 2}))},
               {3, {}}};
  const Statuses before = now;
  CHECK(find_deadlock(before, now, 10s).list() == std::vector{1, 2});
  CHECK(find_deadlock(before, now, 11s).empty());
  CHECK(find_deadlock({}, now, 10s).empty());
  SUBCASE("one has moved in between") { ++now[2].activity; }
  SUBCASE("one has a thread that is not waiting") { now[2].is_blocked = false; }
  SUBCASE("one has work with a rank that may move") { now[2].members[2] = shared({2, 3}); }
  CHECK(find_deadlock(before, now, 10s).empty());
}

TEST_CASE("the table has a row for each wait, and the cause fits it") {
  const std::vector all{0, 1, 2};
  const Statuses statuses{
      {0, waiting_for(named("loss", {"a.py:7", "`if rank == 0`"}), shared(all))},
      {1, waiting_for(named("grads", {"a.py:12", ""}, true), shared(all))},
      {2, waiting_for(named("grads", {"a.py:12", ""}, true), shared(all))}};
  CHECK(doctest::String(explain_deadlock(statuses, RankSet::of(all)).c_str()) ==
        Contains("  Who        Waits for          At       Not submitted by\n"
                 "  rank 0     allreduce 'loss'   a.py:7   ranks 1-2\n"
                 "  ranks 1-2  allreduce 'grads'  a.py:12  rank 0\n"
                 "Likely cause: on rank 0, the collective is under `if rank == 0`"));
  CHECK(cause_of(named("a", {"f:2", ""}), named("b", {"f:2", ""})) == Contains("names differ"));
  CHECK(cause_of(named("a", {"f:2", ""}), named("b", {"f:9", ""})) == Contains("only some ranks"));
  CHECK(cause_of(named("a", {"f:2", "if"}), named("b", {"f:4", "else"})) ==
        Contains("names differ"));
  CHECK(cause_of(named("a", {"f:2", "if"}, true), named("b", {"f:4", "if"})) == Contains("join()"));
  CHECK(cause_of(named("a"), {0, "unnamed barrier #1"}) == Contains("only some ranks call"));
}

TEST_CASE("a receive from any rank waits for every member but its own") {
  const SharedRanks all = shared({0, 1, 2});
  const Statuses statuses{
      {0, receiving_from(all, "a")}, {1, receiving_from(all, "b")}, {2, receiving_from(all, "b")}};
  CHECK(doctest::String(explain_deadlock(statuses, *all).c_str()) ==
        Contains("  rank 0     a          -   ranks 1-2\n"
                 "  ranks 1-2  b          -   ranks 0-2\n"));
}

TEST_CASE("ranks that receive from any rank are not listed beside the late one") {
  const SharedRanks all = shared({0, 1, 2});
  const Statuses statuses{{0, receiving_from(all, "a")}, {1, {}}, {2, receiving_from(all, "a")}};
  CHECK(find_lateness(statuses, 0s).listing == "Missing ranks:\n1: [a]");
}

TEST_CASE("a link that is cut between a send and its receive is named as the cause") {
  SimulatedJob job(3);
  job.cut_link = {1, 2};
  job.statuses = {receiving_from(shared({1}), "a"), receiving_from(shared({2}), "b"),
                  receiving_from(shared({0, 1, 2}), "c")};
  job.statuses[1].pending[0].kind = Kind::kSend;
  job.statuses[1].pending[0].tag = 7;
  const char* cause = "a send or a receive has no partner";
  SUBCASE("the tags differ") {}
  SUBCASE("the tags match") {
    job.statuses[2].pending[0].tag = 7;
    cause = "Likely cause: the network. Rank 1 is sending to rank 2";
  }
  job.run_for(12s);
  CHECK(doctest::String(job.hangs[0].value_or(Hang()).text.c_str()) == Contains(cause));
}

TEST_CASE("a stalled transfer is blamed on a GPU only if a stalled rank uses one") {
  SimulatedJob job(2, {{"ROUNDEL_DEADLOCK_SECONDS", "0"}});
  job.make_all_wait_but(-1);
  job.is_transfer_stalled = true;
  SUBCASE("on the CPU") {}
  SUBCASE("with a GPU") { job.statuses[1].uses_gpu = true; }
  job.run_for(62s);
  REQUIRE(job.warnings().size() == 1);
  const std::string warning = job.warnings()[0];
  CHECK(warning.starts_with("on ranks 0-1, a transfer"));
  CHECK((warning.find("GPU") != std::string::npos) == job.statuses[1].uses_gpu);
}

TEST_CASE("a rank that waits for a late one is listed, but not called late") {
  Status::PendingOperation in_pair = named("inner");
  in_pair.set = 1;
  const Statuses statuses{{0, waiting_for(named("outer"), shared({0, 1, 2, 3}))},
                          {1, waiting_for(in_pair, shared({1, 2}))},
                          {2, {}},
                          {3, waiting_for({0, "join", Kind::kJoin}, shared({0, 1, 2, 3}))}};
  const Lateness late = find_lateness(statuses, 10s);
  CHECK(late.ranks.list() == std::vector{2});
  CHECK(late.listing ==
        "Missing ranks:\n1: [allreduce 'outer']\n"
        "2: [allreduce 'outer', allreduce 'inner' in process set 1]");
  CHECK(find_lateness(statuses, 11s).ranks.empty());
}

TEST_CASE("by default a late rank is named each minute, in few messages, and nothing ends") {
  constexpr int kSize = 200;
  for (const int late : {0, 77}) {
    SimulatedJob world(kSize);
    world.make_all_wait_but(late);
    world.run_for(4s);
    CHECK(world.messages == 0);
    world.run_for(55s);
    CHECK(world.warnings().empty());
    world.run_for(66s);
    REQUIRE(world.warnings().size() == 2);
    CHECK(world.warnings()[0].starts_with("rank " + std::to_string(late) + " is late"));
    CHECK(world.count_hangs() == 0);
    CHECK(world.messages < 125 * 3 * kSize);
  }
}

TEST_CASE("by default a deadlock is found after ten seconds") {
  SimulatedJob world(20);
  world.make_all_wait_but(-1);
  world.statuses[5].pending[0].title = "allreduce 'los'";
  world.run_for(10s);
  CHECK(world.count_hangs() == 0);
  world.run_for(2s);
  CHECK(world.hangs[0].value_or(Hang()).text.starts_with("deadlock: ranks 0-19"));
}

TEST_CASE("by default silence is named after ten seconds, and ends the rest after a minute") {
  for (const std::vector<int>& frozen : {std::vector{0, 1}, {13}}) {
    SimulatedJob world(20);
    world.make_all_wait_but(-1);
    world.frozen = RankSet::of(frozen);
    world.run_for(60s);
    CHECK(world.count_hangs() == 0);
    REQUIRE(world.warnings().size() == 1);
    CHECK(world.warnings()[0].starts_with(world.frozen.describe()));
    world.run_for(10s);
    CHECK(world.count_hangs() == 20 - std::ssize(frozen));
    CHECK(world.hangs[19].value_or(Hang()).culprits.list() == frozen);
  }
}

TEST_CASE("a frozen rank that resumes in time does not end the job") {
  SimulatedJob world(3);
  world.make_all_wait_but(1);
  world.frozen = RankSet(1);
  world.run_for(50s);
  world.frozen = {};
  world.run_for(100s);
  CHECK(world.count_hangs() == 0);
}

}  // namespace roundel::watchdog

namespace roundel::test {

TEST_CASE("a deadlock across process sets raises on every rank, once no thread can end it") {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1, 1}}) {
    std::atomic<bool> has_thread_ended = false;
    run_ranks(hosts, {{"ROUNDEL_DEADLOCK_SECONDS", "1"}}, [&](Runtime& runtime) {
      const int rank = runtime.placement().rank;
      const std::array sets{runtime.add_process_set({0, 1}), runtime.add_process_set({1, 2}),
                            runtime.add_process_set({0, 2})};
      std::jthread idler([&] {
        runtime.submit({}, Then::kWait).wait();
        if (rank != 1) return;
        std::this_thread::sleep_for(std::chrono::seconds(2));
        has_thread_ended = true;
      });
      std::vector<float> values{1};
      CHECK_THROWS_WITH_AS(runtime.submit(sum_of(values, "x", sets[rank]), Then::kWait).wait(),
                           doctest::Contains("rank 2  allreduce 'x' in process set 3  -   rank 0"),
                           CollectiveError);
      CHECK(has_thread_ended);
    });
  }
}

TEST_CASE("the wait of a helper thread is that of the thread it works for") {
  run_ranks({0, 0}, {{"ROUNDEL_DEADLOCK_SECONDS", "1"}}, [](Runtime& runtime) {
    runtime.submit({}, Then::kWait).wait();
    run_threads(1, [&](std::size_t /*thread*/) {
      watchdog::become_helper_thread();
      std::vector<float> values{1};
      const Request request = sum_of(values, std::to_string(runtime.placement().rank));
      CHECK_THROWS_WITH_AS(runtime.submit(request, Then::kWait).wait(),
                           doctest::Contains("deadlock"), CollectiveError);
    });
  });
}

TEST_CASE("a wait with blocks_after is no deadlock while the program may yet go on") {
  run_ranks({0, 0}, {{"ROUNDEL_DEADLOCK_SECONDS", "1"}}, [](Runtime& runtime) {
    std::vector<float> first{1};
    std::vector<float> second{1};
    const bool is_busy = runtime.placement().rank == 0;
    const auto execute = [&] {
      const watchdog::HelperScope helping;
      runtime.submit(sum_of(first, "graph"), Then::kWait)
          .wait_for_end({.blocks_after = std::chrono::minutes(1)});
    };
    std::jthread executor;
    if (is_busy) {
      runtime.lead_from_this_thread();
      executor = std::jthread(execute);
      std::this_thread::sleep_for(std::chrono::seconds(3));
    }
    runtime.submit(sum_of(second, "program"), Then::kWait).wait();
    is_busy ? executor.join() : execute();
    CHECK(first[0] + second[0] == 4);
  });
}

TEST_CASE("the stall limit frees a stream whose GPU work never ends") {
  const Environment environment{{"ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS", "2"},
                                {"ROUNDEL_LOG_LEVEL", "fatal"}};
  std::latch freed(1);
  GpuWorld{{0, 1}, environment, {}, true}.run([&](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector values(program, {1});
    std::promise<void> gate = me.gpu.queue_of(nullptr)->hold();
    program.wait(me.runtime.submit(values.sum(), Then::kWait));
    if (me.rank == 1) freed.wait();
    gate.set_value();
    program.synchronize();
    if (me.rank == 0) freed.count_down();
    CHECK_THROWS_WITH_AS(me.runtime.submit({}, Then::kWait).wait(),
                         doctest::Contains("GPU work has not moved for 2 s"), CollectiveError);
  });
}

}  // namespace roundel::test
