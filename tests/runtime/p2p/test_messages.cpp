// Send and receive, with threads as ranks: matching, mistakes, departures, deadlocks and GPUs.
#include <doctest/doctest.h>

#include <latch>
#include <numeric>
#include <random>

#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

using doctest::Contains;
using Floats = std::vector<float>;

/// The lengths of a tensor that follows its Offer, and of one that is longer than a ring.
constexpr std::array<std::size_t, 2> kShortAndLong{3, 100'003};

Request message(Kind kind, Operand operand, int peer, int tag = 0, int process_set = 0) {
  Request request;
  request.kind = kind;
  request.tag = tag;
  request.process_set = process_set;
  operand.peer = peer;
  request.operands.push_back(std::move(operand));
  return request;
}

/// One rank's calls.
struct Caller {
  Work send(Floats& values, int to, int tag = 0, int process_set = 0) const {
    return start(Kind::kSend, values, to, tag, process_set);
  }
  Work receive(Floats& values, int from, int tag = 0, int process_set = 0) const {
    return start(Kind::kReceive, values, from, tag, process_set);
  }
  Work start(Kind kind, Floats& values, int peer, int tag, int process_set) const {
    return runtime->submit(message(kind, sum_of(values).operands[0], peer, tag, process_set),
                           Then::kCompute);
  }
  void barrier() const { runtime->submit({}, Then::kWait).wait(); }

  Runtime* runtime;
  int rank;
};

/// Runs `body` on three ranks, once each through shared memory, the transport and both.
void on_each_stream(const std::function<void(Caller)>& body, Environment environment = {}) {
  environment["ROUNDEL_MPI_CHUNK_SIZE"] = "64K";  // so that a long tensor fills the window
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 1, 2}, {0, 0, 2}}) {
    run_ranks(hosts, environment, [&](Runtime& runtime) {
      body({&runtime, runtime.placement().rank});
    });
  }
}

Floats floats_from(std::size_t first, std::size_t length) {
  Floats values(length);
  std::iota(values.begin(), values.end(), static_cast<float>(first));
  return values;
}

std::string error_of(const Work& work) {
  return message_of<CollectiveError>([&] { work.wait(); });
}

}  // namespace

TEST_CASE("random messages reach the receive with their peer, their tag and their place in line") {
  struct Planned {
    int from, to, tag;
    std::size_t length;
  };
  constexpr std::array<std::size_t, 8> kLengths{0, 1, 7, 4095, 4096, 4097, 16384, 70'001};
  std::mt19937 random(28);  // NOLINT(*-random-generator-seed, cert-*): a test must repeat
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  std::vector<Planned> plan(120);
  for (Planned& one : plan) one = {below(3), below(3), below(3), kLengths[below(8)]};

  on_each_stream([&](Caller me) {
    std::vector<Floats> sent(plan.size());
    std::vector<Floats> received(plan.size());
    std::vector<Work> works;
    const auto start_receives = [&](int tag) {
      for (std::size_t at = 0; at < plan.size(); ++at) {
        if (plan[at].to != me.rank || plan[at].tag != tag) continue;
        received[at].resize(plan[at].length);
        works.push_back(me.receive(received[at], plan[at].from, tag));
      }
    };
    start_receives(2);
    for (std::size_t at = 0; at < plan.size(); ++at) {
      if (plan[at].from != me.rank) continue;
      sent[at] = floats_from(at, plan[at].length);
      works.push_back(me.send(sent[at], plan[at].to, plan[at].tag));
    }
    start_receives(1);
    me.barrier();
    start_receives(0);
    for (const Work& work : works) work.wait();
    for (std::size_t at = 0; at < plan.size(); ++at) {
      if (plan[at].to == me.rank) CHECK(received[at] == floats_from(at, plan[at].length));
    }
  });
}

TEST_CASE("a receive from any rank says whose message it took") {
  on_each_stream([](Caller me) {
    for (const std::size_t length : kShortAndLong) {
      Floats values(length, static_cast<float>(me.rank));
      std::set<int> sources;
      for (int left = 2; me.rank == 1 && left > 0; --left) {
        const Work work = me.receive(values, kNoPeer);
        work.wait();
        CHECK(values == Floats(length, static_cast<float>(work.operation->source)));
        sources.insert(work.operation->source);
      }
      if (me.rank == 1) CHECK(sources == std::set{0, 2});
      if (me.rank != 1) me.send(values, 1).wait();
      me.barrier();
    }
  });
}

TEST_CASE("a message stays in its process set, even if another has had that id") {
  on_each_stream([](Caller me) {
    Floats stale{1};
    Floats in_world{2};
    Floats in_set{3};
    int set = me.runtime->add_process_set({0, 2});
    std::optional<Work> never_received;
    if (me.rank == 0) never_received = me.send(stale, 2, 0, set);
    me.runtime->remove_process_set(set);
    REQUIRE(std::exchange(set, me.runtime->add_process_set({0, 2})) == set);
    if (me.rank == 0) {
      const Work first = me.send(in_world, 2);
      me.send(in_set, 2, 0, set).wait();
      first.wait();
      CHECK(error_of(*never_received) != "nothing was thrown");
    } else if (me.rank == 2) {
      Floats values{0};
      me.receive(values, kNoPeer, 0, set).wait();
      CHECK(values == in_set);
      me.receive(values, 0).wait();
      CHECK(values == in_world);
    }
  });
}

TEST_CASE("tensors travel in row-major order, however each lies in memory") {
  on_each_stream([](Caller me) {
    for (const std::int64_t rows : {2, 3000}) {
      const auto length = static_cast<std::size_t>(rows) * 3;
      Floats values = me.rank == 0 ? floats_from(0, length) : Floats(2 * length, -1);
      Operand operand{{values.data(), DType::kFloat32, {rows, 3}, {1, rows}}, {}, {}};
      if (me.rank == 2) operand.input.strides = {6, 2};
      if (me.rank == 1) continue;
      const Kind kind = me.rank == 0 ? Kind::kSend : Kind::kReceive;
      me.runtime->submit(message(kind, operand, 2 - me.rank), Then::kWait).wait();
      if (me.rank == 0) continue;
      Floats expected(2 * length, -1);
      for (std::int64_t at = 0; at < rows * 3; ++at) {
        const std::int64_t row = at / 3;
        expected[2 * at] = static_cast<float>(row + at % 3 * rows);
      }
      CHECK(values == expected);
    }
  });
}

TEST_CASE("a message that does not fit fails on both sides, writes nothing, and is survived") {
  on_each_stream([](Caller me) {
    if (me.rank == 1) return;
    for (const std::size_t length : kShortAndLong) {
      Floats values(length + (me.rank == 2 ? 1 : 0), static_cast<float>(me.rank));
      const auto start = [&] {
        return me.rank == 0 ? me.send(values, 2, 7) : me.receive(values, 0, 7);
      };
      CHECK(error_of(start()) ==
            fmt::format("{} with tag 7 failed: rank 0 sends {} element(s) of float32, but rank 2 "
                        "receives into {} element(s) of float32. Both tensors need the same dtype, "
                        "size and kind of device",
                        me.rank == 0 ? "send to rank 2" : "receive from rank 0", length,
                        length + 1));
      CHECK(values[0] == static_cast<float>(me.rank));
      values.resize(length);
      start().wait();
      CHECK(values == Floats(length, 0));
    }
    Floats one{1};
    CHECK_THROWS_WITH_AS(me.send(one, 3), Contains("ranks go from 0 to 2"), UsageError);
  });
}

TEST_CASE("a rank that has shut down fails the messages for it, and no others") {
  on_each_stream([](Caller me) {
    Floats values{static_cast<float>(me.rank)};
    if (me.rank == 2) return;
    CHECK(error_of(me.rank == 0 ? me.send(values, 2) : me.receive(values, 2)).c_str() ==
          Contains("failed: rank 2 has shut down or exited without"));
    (me.rank == 0 ? me.send(values, 1) : me.receive(values, kNoPeer)).wait();
    CHECK(values[0] == 0);
    if (me.rank == 0) return;
    CHECK(error_of(me.receive(values, kNoPeer)).c_str() ==
          Contains("every other rank has shut down or exited without sending it"));
  });
}

TEST_CASE("sends and receives that wait for each other are a deadlock, with its cause") {
  const Environment hasty{{"ROUNDEL_DEADLOCK_SECONDS", "1"}};
  run_ranks({0, 0, 2}, hasty, [](Runtime& runtime) {
    const Caller me{&runtime, runtime.placement().rank};
    Floats values{1};
    const std::string error = error_of(me.send(values, (me.rank + 1) % 3));
    CHECK(error.c_str() == Contains("rank 2  send to rank 0  -   rank 0"));
    CHECK(error.c_str() == Contains("every rank sends before it receives"));
  });
  run_ranks({0, 1}, hasty, [](Runtime& runtime) {
    const Caller me{&runtime, runtime.placement().rank};
    Floats values{1};
    const Work work = me.rank == 0 ? me.receive(values, 1, 5) : runtime.submit({}, Then::kWait);
    const std::string error = error_of(work);
    CHECK(error.c_str() == Contains("rank 0  receive from rank 1 with tag 5"));
    CHECK(error.c_str() == Contains("a send or a receive has no partner"));
  });
}

TEST_CASE("a receive is in no deadlock while any of its possible senders is still working") {
  run_ranks({0, 0, 2}, {{"ROUNDEL_DEADLOCK_SECONDS", "1"}}, [](Runtime& runtime) {
    const Caller me{&runtime, runtime.placement().rank};
    Floats values{static_cast<float>(me.rank)};
    if (me.rank == 2) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2500));
    } else {
      me.receive(values, me.rank == 1 ? kNoPeer : 1).wait();
    }
    if (me.rank != 0) me.send(values, me.rank - 1).wait();
    CHECK(values[0] == 2);
  });
}

TEST_CASE("GPU tensors go round a ring, through NCCL or through the host") {
  for (const bool has_nccl : {true, false}) {
    GpuWorld{{0, 0, 2}, {{"ROUNDEL_GPU_PATH", has_nccl ? "nccl" : "host"}}}.run([&](GpuRank me) {
      const GpuProgram program(me.runtime, me.gpu);
      const int next = (me.rank + 1) % 3;
      const int previous = (me.rank + 2) % 3;
      for (const std::size_t length : {1, 5000, 1}) {
        const GpuVector sent(program, floats_from(me.rank, length));
        const GpuVector received(program, Floats(length));
        const GpuVector ones(program, {1});
        const std::array works{
            me.runtime.submit(message(Kind::kSend, sent.operand(), next), Then::kCompute),
            me.runtime.submit(ones.sum(), Then::kCompute),
            me.runtime.submit(message(Kind::kReceive, received.operand(), kNoPeer),
                              Then::kCompute)};
        for (const Work& work : works) program.wait(work);
        CHECK(works[2].operation->source == previous);
        CHECK(received.read() == floats_from(previous, length));
        CHECK(ones.read()[0] == 3);
      }
      CHECK(me.runtime.uses_nccl() == has_nccl);
    });
  }
}

TEST_CASE("a GPU tensor and a CPU tensor do not match") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    Floats values{1};
    const GpuVector on_gpu(program, values);
    const Request request = me.rank == 0 ? message(Kind::kSend, on_gpu.operand(), 1)
                                         : message(Kind::kReceive, sum_of(values).operands[0], 0);
    CHECK(
        error_of(me.runtime.submit(request, Then::kWait)).c_str() ==
        Contains("float32 on a GPU, but rank 1 receives into 1 element(s) of float32 on the CPU"));
  });
}

}  // namespace roundel::test
