// Persistent operations, and small data that rides with its vote.
#include <doctest/doctest.h>

#include <bit>

#include "runtime/negotiation/ballot.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

void on_three_paths(const std::function<void(Runtime&, int)>& body) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1, 2}, {0, 0, 2}}) {
    run_ranks(hosts, {}, [&](Runtime& runtime) { body(runtime, runtime.placement().rank); });
  }
}

/// Merges the ballots of members that each carry a request, as those of one host are.
struct Carriers {
  Carriers(std::span<const Request> requests, std::span<const Piggyback::Id> ids)
      : ballots(requests.size()), encoded(requests.size()) {
    for (std::size_t rank = 0; rank < requests.size(); ++rank) {
      ballots[rank].piggyback = {static_cast<int>(rank),
                                 tiered::Hosts(std::vector<int>(requests.size())).place_of(rank)};
      ballots[rank].piggyback.load(ids[rank], requests[rank]);
      ballots[rank].encode(encoded[rank]);
    }
    for (std::size_t other = 1; other < requests.size(); ++other) ballots[0].merge(encoded[other]);
  }

  std::vector<Ballot> ballots;
  std::vector<std::string> encoded;
};

}  // namespace

TEST_CASE("a persistent operation starts many times, and matches plain ones") {
  on_three_paths([](Runtime& runtime, int rank) {
    for (const std::string name : {"x", ""}) {
      std::vector<float> values(3);
      std::vector<float> moved(3);
      PreparedOperation prepared = runtime.prepare(sum_of(values, name));
      for (int step = 0; step < 6; ++step) {
        std::vector<float>& own = step % 3 == 2 ? moved : values;
        own.assign(3, static_cast<float>(step * rank));
        REQUIRE(prepared.rebind(0, sum_of(own).operands[0].input, kHost));
        const bool is_plain = rank == step;
        (is_plain ? runtime.submit(sum_of(own, name), Then::kWait)
                  : runtime.start(prepared, Then::kCompute))
            .wait();
        CHECK(own == std::vector<float>(3, static_cast<float>(3 * step)));
        // Another shape under the same name takes the cache entry away.
        std::vector<float> other(1);
        if (step == 3) runtime.submit(sum_of(other, name), Then::kWait).wait();
      }
      std::vector<float> longer(4);
      CHECK_FALSE(prepared.rebind(0, sum_of(longer).operands[0].input, kHost));
    }
  });
}

TEST_CASE("a persistent operation survives a disagreement and a join, but not its process set") {
  on_three_paths([](Runtime& runtime, int rank) {
    std::vector<float> values{1};
    std::vector<float> longer(2);
    PreparedOperation prepared = runtime.prepare(sum_of(values, "x"));
    const auto run = [&] { runtime.start(prepared, Then::kWait).wait(); };
    CHECK(message_of<CollectiveError>([&] {
            rank == 0 ? static_cast<void>(runtime.submit(sum_of(longer, "x"), Then::kWait).wait())
                      : run();
          }).c_str() == doctest::Contains("ranks disagree"));
    run();
    if (rank != 0) run();
    Request join;
    join.kind = Kind::kJoin;
    runtime.submit(join, Then::kWait).wait();
    run();
    CHECK(values[0] == 3 + 6 + 6);

    const int set = runtime.add_process_set({0, 1});
    if (rank == 2) return runtime.remove_process_set(set);
    prepared = runtime.prepare(sum_of(values, "x", set));
    if (rank == 0) {
      runtime.start(prepared, Then::kCompute);
      CHECK(message_of<UsageError>(run).c_str() == doctest::Contains("still in flight"));
    }
    runtime.remove_process_set(set);
    CHECK_FALSE(prepared.is_open());
  });
}

TEST_CASE("data that rides with its vote gives the bits of the back end") {
  on_three_paths([](Runtime& runtime, int rank) {
    // The sum depends on the order of its terms. The first call is announced, and so cannot ride.
    const std::array terms{1e8F, 1.0F, -1e8F};
    std::vector<std::uint32_t> results;
    for (std::size_t call = 0; call < 6; ++call) {
      std::vector<float> values{terms[(static_cast<std::size_t>(rank) + call / 3) % 3]};
      runtime.submit(sum_of(values, std::to_string(call / 3)), Then::kWait).wait();
      results.push_back(std::bit_cast<std::uint32_t>(values[0]));
      CHECK(results[call] == results[call / 3 * 3]);
    }
  });
}

TEST_CASE("a ballot carries an allreduce only if every member's carries the same one") {
  std::array<std::vector<float>, 3> values{{{1, 2}, {10, 20}, {100, 200}}};
  const std::array requests{sum_of(values[0]), sum_of(values[1]), sum_of(values[2])};
  using Ids = std::array<Piggyback::Id, 3>;
  const Ids same{{{1, 5}, {1, 5}, {1, 5}}};
  CHECK_FALSE(Carriers(requests, Ids{{{1, 5}, {1, 6}, {1, 5}}}).ballots[0].piggyback.is_loaded());
  CHECK_FALSE(Carriers(requests, Ids{{{1, 5}, {}, {1, 5}}}).ballots[0].piggyback.is_loaded());

  Carriers carriers(requests, same);
  REQUIRE(carriers.ballots[0].piggyback.is_loaded());
  carriers.ballots[0].piggyback.deliver();
  CHECK(values[0] == std::vector<float>{111, 222});
}

TEST_CASE("a small sum or broadcast crosses the network once, with its vote") {
  using Hosts = std::vector<int>;
  // Rank 0 is its host's leader, and sends one message on each level of the tree.
  for (const auto& placement : std::vector<std::pair<Hosts, std::size_t>>{
           {{0, 1}, 1}, {{0, 1, 2, 3, 4}, 3}, {{0, 0, 2, 3, 3, 3}, 2}}) {
    auto transports = thread_transports(placement.first);
    run_threads(transports.size(), [&](std::size_t rank) {
      const Transport& transport = *transports[rank];
      const auto runtime = std::make_shared<Runtime>(std::move(transports[rank]), Environment{});
      for (const Kind kind : {Kind::kAllreduce, Kind::kBroadcast}) {
        std::size_t fewest = SIZE_MAX;  // a long wait for a slow rank adds a round now and then
        const auto size = static_cast<float>(transports.size());
        for (int call = 0; call < 20; ++call) {
          std::vector<float> values(100, -static_cast<float>(rank));
          Request request = sum_of(values);
          request.kind = kind;
          request.root = 1;
          const std::size_t before = messages_sent_by(transport);
          runtime->submit(request, Then::kWait).wait();
          fewest = std::min(fewest, messages_sent_by(transport) - before);
          CHECK(values.back() == (kind == Kind::kBroadcast ? -1 : -size * (size - 1) / 2));
        }
        if (rank == 0) CHECK(fewest == placement.second);
      }
      runtime->shutdown();
    });
  }
}

}  // namespace roundel::test
