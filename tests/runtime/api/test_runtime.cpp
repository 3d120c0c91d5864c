// The Runtime as a whole, with threads as ranks: errors, waits, process sets and process groups.
#include <doctest/doctest.h>

#include <latch>

#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

using doctest::Contains;
using Floats = std::vector<float>;

/// Runs `body` on three ranks, once each through shared memory, MPI's path and both.
void on_each_path(const std::function<void(Runtime&, int)>& body) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1, 2}, {0, 0, 2}}) {
    run_ranks(hosts, {}, [&](Runtime& runtime) { body(runtime, runtime.placement().rank); });
  }
}

void run(Runtime& runtime, Request request) {
  runtime.submit(std::move(request), Then::kWait).wait();
}

void check_usable(Runtime& runtime) {
  Floats ones{1};
  run(runtime, sum_of(ones, "x"));
  CHECK(ones[0] == 3);
}

}  // namespace

TEST_CASE("placement follows the hosts, even or not") {
  const std::vector hosts{0, 1, 1, 0, 1};
  const auto of = [&](int rank) {
    const Placement placement = Placement::of(rank, hosts);
    return std::array{placement.local_rank, placement.local_size, placement.cross_rank,
                      placement.cross_size};
  };
  CHECK(of(0) == std::array{0, 2, 0, 2});
  CHECK(of(1) == std::array{0, 3, 1, 2});
  CHECK(of(2) == std::array{1, 3, 0, 2});
  CHECK(of(3) == std::array{1, 2, 1, 2});
  CHECK(of(4) == std::array{2, 3, 0, 1});
}

TEST_CASE("a disagreement names what each rank sent, changes no buffer, and is survived") {
  on_each_path([](Runtime& runtime, int rank) {
    const auto expect = [&](const std::function<void(Request&)>& deviate, const std::string& text) {
      Floats values{1, 2, 3, 4};
      Request request = sum_of(values, "x");
      deviate(request);
      CHECK(message_of<CollectiveError>([&] { run(runtime, request); }) == text);
      CHECK(values == Floats{1, 2, 3, 4});
      check_usable(runtime);
    };
    const std::string prefix = "allreduce 'x' failed: ranks disagree on the ";
    expect([&](Request& request) { request.operands[0].input.shape[0] = rank == 1 ? 3 : 4; },
           prefix + "tensor: ranks 0, 2 sent float32[4]; rank 1 sent float32[3]");
    expect(
        [&](Request& request) {
          if (rank == 0) request.operands[0].input.dtype = DType::kInt32;
        },
        prefix + "tensor: rank 0 sent int32[4]; ranks 1-2 sent float32[4]");
    expect([&](Request& request) { request.op = rank == 2 ? ReduceOp::kMax : ReduceOp::kSum; },
           prefix + "arguments: ranks 0-1 sent op=Sum; rank 2 sent op=Max");
    expect([&](Request& request) { request.prescale = rank == 2 ? 0.5 : 1; },
           prefix +
               "arguments: ranks 0-1 sent op=Sum; rank 2 sent op=Sum, prescale_factor=0.5, "
               "postscale_factor=1");
    expect(
        [&](Request& request) {
          request.kind = Kind::kBroadcast;
          request.root = rank / 2;
        },
        "broadcast 'x' failed: ranks disagree on the arguments: ranks 0-1 sent root_rank=0; rank 2 "
        "sent root_rank=1");
  });
}

TEST_CASE("labels that may differ are not compared, and a refusal has this rank's own") {
  on_each_path([](Runtime& runtime, int rank) {
    Floats values{1, 2};
    Request request = sum_of(values, "x");
    request.labels_may_differ = true;
    const std::string label = request.operands[0].label = "dense_" + std::to_string(rank);
    run(runtime, request);
    CHECK(values == Floats{3, 6});
    request.operands[0].input.shape[0] = rank == 1 ? 1 : 2;
    const Work work = runtime.submit(request, Then::kWait);
    CHECK_THROWS_WITH_AS(work.wait(), Contains(label.c_str()), CollectiveError);
    CHECK(work.operation->is_refused);
    request.expected_ranks = {0, 1};
    CHECK_THROWS_WITH_AS(run(runtime, request), Contains("compile it again"), UsageError);
  });
}

TEST_CASE("another thread can end a wait early") {
  on_each_path([](Runtime& runtime, int rank) {
    Floats values{1};
    if (rank != 0) check_usable(runtime);
    const Work work = runtime.submit(sum_of(values, "late"), Then::kWait);
    if (rank == 0) {
      std::atomic<bool> has_news = false;
      const std::jthread messenger([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        has_news = true;
        runtime.wake();
      });
      work.wait_for_end({.or_until = [&] { return has_news.load(); }});
      CHECK_FALSE(work.done());
      check_usable(runtime);
    }
    work.wait();
    CHECK(values[0] == 3);
  });
}

TEST_CASE("a name in flight is refused, and the first operation stays good") {
  on_each_path([](Runtime& runtime, int rank) {
    Floats first{1};
    Floats second{1};
    std::optional<Work> work;
    if (rank == 0) {
      work = runtime.submit(sum_of(first, "twice"), Then::kCompute);
      CHECK_THROWS_WITH_AS(run(runtime, sum_of(second, "twice")), Contains("already in flight"),
                           UsageError);
    }
    check_usable(runtime);
    if (rank != 0) work = runtime.submit(sum_of(first, "twice"), Then::kWait);
    if (work) work->wait();
    CHECK(first[0] == 3);
  });
}

TEST_CASE("the coordinator finishes an operation that nobody waits for") {
  on_each_path([](Runtime& runtime, int /*rank*/) {
    Floats values(100'000, 1);
    const Work work = runtime.submit(sum_of(values), Then::kCompute);
    while (!work.done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    CHECK(values == Floats(100'000, 3));
  });
}

TEST_CASE("many threads on each rank submit and wait at once") {
  on_each_path([](Runtime& runtime, int rank) {
    run_threads(4, [&](std::size_t thread) {
      for (std::size_t call = 0; call < 60; ++call) {
        Floats values(1 + call * call * thread,
                      static_cast<float>(rank) + static_cast<float>(call));
        const Then then = (call + thread) % 2 == 0 ? Then::kWait : Then::kCompute;
        runtime.submit(sum_of(values, std::to_string(thread)), then).wait();
        CHECK(values == Floats(values.size(), static_cast<float>(3 + 3 * call)));
      }
    });
  });
}

TEST_CASE("a rank's shutdown fails what needs it, and nothing else") {
  on_each_path([](Runtime& runtime, int rank) {
    const int pair = runtime.add_process_set({0, 1});
    if (rank == 2) return;
    Floats values{1};
    for (int attempt = 0; attempt < 2; ++attempt) {
      CHECK_THROWS_WITH_AS(run(runtime, sum_of(values, "x")), Contains("rank 2 has shut down"),
                           CollectiveError);
      run(runtime, sum_of(values, "x", pair));
    }
    CHECK(values[0] == 4);
  });
}

TEST_CASE("shutdown does not wait for ranks that are busy elsewhere") {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1, 2}, {0, 0, 2}}) {
    std::latch left(1);
    run_ranks(hosts, {}, [&](Runtime& runtime) {
      if (runtime.placement().rank != 1) return left.wait();
      runtime.shutdown();
      left.count_down();
      Floats values{1};
      CHECK_THROWS_AS(run(runtime, sum_of(values)), CollectiveError);
    });
  }
}

TEST_CASE("a rank that exits without shutdown() is named") {
  auto transports = thread_transports({0, 0, 0});
  std::latch started(3);
  run_threads(3, [&](std::size_t rank) {
    const auto runtime = std::make_shared<Runtime>(std::move(transports[rank]), Environment{});
    started.arrive_and_wait();
    if (rank == 1) return;
    // By then rank 0 has failed too, and rank 2 must not blame it.
    if (rank == 2) std::this_thread::sleep_for(4 * kTick);
    Floats values{1};
    CHECK_THROWS_WITH_AS(run(*runtime, sum_of(values, "x")),
                         Contains("allreduce 'x' failed: rank 1 died"), CollectiveError);
  });
}

TEST_CASE("process sets are checked, removed, and their numbers reused") {
  on_each_path([](Runtime& runtime, int rank) {
    CHECK_THROWS_WITH_AS(runtime.add_process_set({0, 3}), Contains("out of range"), UsageError);
    CHECK_THROWS_WITH_AS(runtime.add_process_set({1, 1}), Contains("repeats"), UsageError);
    CHECK_THROWS_WITH_AS(runtime.add_process_set({2, 1, 0}), Contains("already has"), UsageError);
    CHECK_THROWS_WITH_AS(runtime.add_process_set({rank / 2}),
                         Contains("ranks 0-1 sent add [0]; rank 2 sent add [1]"), CollectiveError);
    std::vector<int> many(1000, 1);
    CHECK_THROWS_WITH_AS(runtime.add_process_set(many), Contains("1, ..., 1] (1000 ranks, hash"),
                         UsageError);
    std::fill_n(many.begin(), 500 + rank, 0);  // the lists differ only in the part that is left out
    CHECK_THROWS_WITH_AS(runtime.add_process_set(many), Contains("disagree"), CollectiveError);
    for (int outsider = 0; outsider < 3; ++outsider) {
      const int id = runtime.add_process_set({(outsider + 1) % 3, (outsider + 2) % 3});
      CHECK(id == 1);
      Floats values{static_cast<float>(rank)};
      std::optional<Work> orphan;
      if (rank == outsider) {
        CHECK_THROWS_WITH_AS(run(runtime, sum_of(values, "", id)), Contains("is not in"),
                             UsageError);
      } else {
        run(runtime, sum_of(values, "", id));
        CHECK(values[0] == static_cast<float>(3 - outsider));
        orphan = runtime.submit(sum_of(values, std::to_string(rank), id), Then::kCompute);
      }
      runtime.remove_process_set(id);
      if (orphan) CHECK_THROWS_WITH_AS(orphan->wait(), Contains("was removed"), CollectiveError);
    }
  });
}

TEST_CASE("a wait is deferred in a stalemate, also one that spans process sets") {
  on_each_path([](Runtime& runtime, int rank) {
    for (const int other_set : {0, runtime.add_process_set({0, 1})}) {
      Floats gradients{1};
      Floats loss{1};
      const bool in_other = rank < 2 || other_set == 0;
      if (rank == 1) run(runtime, sum_of(loss, "loss", other_set));
      const Work work = runtime.submit(sum_of(gradients, "gradients"), Then::kWait);
      if (rank != 1 && in_other) {
        CHECK_FALSE(work.wait({{}, Defer::kWhenAllBlocked}));
        run(runtime, sum_of(loss, "loss", other_set));
      }
      CHECK(work.wait({{}, Defer::kAsLastResort}));
      CHECK(gradients[0] == 3);
    }
  });
}

TEST_CASE("only its members create a process group, and its tag index is reused") {
  on_each_path([](Runtime& runtime, int rank) {
    const std::chrono::hours limit(1);
    const auto total_in = [&](int set) {
      Floats values{static_cast<float>(1 << rank)};
      run(runtime, sum_of(values, "", set));
      return values[0];
    };
    const int low = rank != 2 ? runtime.add_process_group({1, 0}, limit) : 0;
    const int high = rank != 0 ? runtime.add_process_group({1, 2}, limit) : 0;
    const int own = runtime.add_process_group({rank}, limit);
    const int all = runtime.add_process_group({0, 1, 2}, limit);
    CHECK(runtime.add_process_set({0, 1}) == 1);
    if (rank != 2) CHECK(total_in(low) == 3);
    if (rank != 0) CHECK(total_in(high) == 6);
    CHECK(total_in(own) == static_cast<float>(1 << rank));
    CHECK(total_in(all) == 7);
    runtime.remove_process_group(all);
    CHECK(runtime.add_process_group({0, 1, 2}, limit) == all);
    CHECK(total_in(all) == 7);
  });
}

TEST_CASE("a process group fails for a member that has left, but not for another rank that has") {
  run_ranks({0, 1, 2}, {}, [](Runtime& runtime) {
    const int rank = runtime.placement().rank;
    const std::chrono::hours limit(1);
    if (rank == 2) return;
    if (rank == 1) std::this_thread::sleep_for(4 * kTick);
    runtime.remove_process_group(runtime.add_process_group({0, 1}, limit));
    if (rank == 1) return;
    CHECK_THROWS_WITH(runtime.add_process_group({0, 2}, limit),
                      Contains("rank 2 shut down or exited"));
  });
}

TEST_CASE("a process group fails if its members have different lists") {
  std::latch over(3);
  auto transports = thread_transports({0, 0, 0});
  run_threads(3, [&](std::size_t rank) {
    const auto runtime = std::make_shared<Runtime>(std::move(transports[rank]), Environment());
    const std::chrono::hours limit(1);
    if (rank == 0) CHECK_THROWS_AS(runtime->add_process_group({0, 1}, limit), CollectiveError);
    if (rank == 1) {
      CHECK_THROWS_WITH(runtime->add_process_group({0, 1, 2}, limit),
                        Contains("one with other members"));
    }
    over.arrive_and_wait();
  });
}

TEST_CASE("a process group fails when its time is up") {
  std::latch over(2);
  auto transports = thread_transports({0, 1});
  run_threads(2, [&](std::size_t rank) {
    const auto runtime = std::make_shared<Runtime>(std::move(transports[rank]), Environment());
    if (rank == 0) {
      CHECK_THROWS_WITH(runtime->add_process_group({0, 1}, std::chrono::milliseconds(100)),
                        Contains("not all members have arrived within 0.1 s"));
    }
    over.arrive_and_wait();
  });
}

TEST_CASE("a wait is not deferred for a rank that is only late") {
  on_each_path([](Runtime& runtime, int rank) {
    const int pair = runtime.add_process_set({1, 2});
    Floats values{1};
    if (rank == 2) std::this_thread::sleep_for(4 * kTick);
    if (rank != 0) run(runtime, sum_of(values, "", pair));
    CHECK(runtime.submit(sum_of(values), Then::kWait).wait({{}, Defer::kWhenAllBlocked}));
    CHECK(values[0] == 5);
  });
}

}  // namespace roundel::test
