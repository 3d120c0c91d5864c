// How operations become NCCL's launches: groups, overlap, registration and half types.
#include <doctest/doctest.h>

#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

using Floats = std::vector<float>;

/// A grouped call, which goes through the fusion buffer.
Request bucket_of(const GpuVector& first, const GpuVector& second, std::string name, int set = 0) {
  Request request = first.sum(std::move(name), set);
  request.operands.push_back(second.operand());
  return request;
}

}  // namespace

TEST_CASE("operations that are ready together share a group of NCCL's, but for grouped sums") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    std::size_t fewest = SIZE_MAX;
    // The coordinator's tick can split a round, so they get several chances.
    for (int attempt = 0; attempt < 5; ++attempt) {
      std::vector<GpuVector> tensors;
      while (tensors.size() < 5)
        tensors.emplace_back(program, Floats{1, static_cast<float>(me.rank)});
      std::vector requests{tensors[0].sum("a"), tensors[1].sum("b"), tensors[2].sum("c"),
                           bucket_of(tensors[3], tensors[4], "A, which sorts first")};
      requests[1].op = ReduceOp::kProduct;
      requests[2].kind = Kind::kBroadcast;
      me.gpu.counts.clear();
      std::vector<Work> works;
      works.reserve(requests.size());
      for (const Request& request : requests)
        works.push_back(me.runtime.submit(request, Then::kWait));
      for (const Work& work : works) program.wait(work);
      CHECK(tensors[0].read() == Floats{2, 1});
      CHECK(tensors[1].read() == Floats{1, 0});
      CHECK(tensors[2].read() == Floats{1, 0});
      CHECK(tensors[4].read() == Floats{2, 1});
      CHECK(me.gpu.counts[Counted::kNcclCalls] == 4);
      fewest = std::min(fewest, me.gpu.counts[Counted::kNcclLaunches]);
    }
    CHECK(fewest == 2);
  });
}

TEST_CASE("the last rank to start a bucket launches it before the call returns") {
  std::atomic<int> started{0};
  GpuWorld{}.run([&](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector first(program, {0});
    const GpuVector second(program, {0});
    PreparedOperation bucket = me.runtime.prepare(bucket_of(first, second, "bucket"));
    int launched_at_once = 0;
    for (int step = 1; step <= 10; ++step) {
      while (me.rank == 1 && started < step) std::this_thread::yield();
      const Work work = me.runtime.start(bucket, Then::kCompute);
      launched_at_once += work.done() ? 1 : 0;
      if (me.rank == 0) ++started;
      program.wait(work);
    }
    if (me.rank == 1) CHECK(launched_at_once > 0);  // a tick may come between
  });
}

TEST_CASE("a bucket is packed while NCCL still has the one before") {
  std::atomic<bool> has_looked{false};
  GpuWorld{}.run([&](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    std::vector<GpuVector> tensors;
    while (tensors.size() < 4)
      tensors.emplace_back(program, Floats{static_cast<float>(tensors.size())});
    std::optional<std::promise<void>> gate;
    if (me.rank == 1) gate = me.gpu.queue_of(nullptr)->hold();  // so no NCCL call can end
    const std::array works{me.runtime.submit(bucket_of(tensors[0], tensors[1], "a"), Then::kWait),
                           me.runtime.submit(bucket_of(tensors[2], tensors[3], "b"), Then::kWait)};
    for (const Work& work : works) work.wait();
    if (me.rank == 0) {
      const Clock::time_point deadline = Clock::now() + std::chrono::seconds(10);
      const auto packs = [&] { return me.gpu.counts[Counted::kFinishedKernels]; };
      while (packs() < 2 && Clock::now() < deadline) std::this_thread::yield();
      CHECK(packs() == 2);
      CHECK(works[0].operation->stream_sync->is_in_use());
      has_looked = true;
    } else {
      while (!has_looked) std::this_thread::yield();
      gate->set_value();
    }
    for (const Work& work : works) program.wait(work);
    CHECK(tensors[1].read() == Floats{2});
    CHECK(tensors[3].read() == Floats{6});
  });
}

TEST_CASE("an unnamed operation is packed only after the launches before it") {
  std::atomic<bool> has_launched{false};
  GpuWorld{}.run([&](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector values(program, {1});
    std::optional<std::promise<void>> gate;
    if (me.rank == 1) gate = me.gpu.queue_of(nullptr)->hold();  // so no NCCL call can end
    Request doubled = values.sum();
    doubled.prescale = 2;
    me.runtime.submit(values.sum(), Then::kWait).wait();
    const Work second = me.runtime.submit(doubled, Then::kWait);
    second.wait();
    if (me.rank == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));  // for a kernel that is not held
      CHECK(me.gpu.counts[Counted::kFinishedKernels] == 0);
      has_launched = true;
    } else {
      while (!has_launched) std::this_thread::yield();
      gate->set_value();
    }
    program.wait(second);
    CHECK(values.read() == Floats{8});
  });
}

TEST_CASE("a bucket that needs no cast or scale copies only its small tensors") {
  GpuWorld{}.run([](GpuRank me) {
    constexpr std::size_t kLarge = 1 << 16;
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector large(program, Floats(kLarge, 1));
    const GpuVector small(program, {2, 3, 4});
    program.wait(me.runtime.submit(bucket_of(small, large, "bucket"), Then::kWait));
    CHECK(large.read() == Floats(kLarge, 2));
    CHECK(small.read() == Floats{4, 6, 8});
    CHECK(me.gpu.counts[Counted::kNcclLaunches] == 1);
    CHECK(me.gpu.counts[Counted::kKernelBytes] == 2 * small.bytes().size());
  });
}

TEST_CASE("the fusion buffer is registered by all ranks or by none") {
  const std::vector<std::pair<bool, std::function<void(int, Simulation&)>>> cases{
      {true, [](int /*rank*/, Simulation& setup) { setup.nccl_version = 21903; }},
      {false, [](int /*rank*/, Simulation& setup) { setup.nccl_version = 21806; }},
      {false, [](int rank, Simulation& setup) { setup.nccl_can_allocate = rank != 1; }},
      {false, [](int rank, Simulation& setup) { setup.nccl_can_register = rank != 2; }}};
  for (const auto& one : cases) {
    GpuWorld{{0, 0, 0}, {{"ROUNDEL_GPU_BUFFER_SIZE", "4K"}}, one.second}.run([&](GpuRank me) {
      const int pair = me.runtime.add_process_set({1, 2});
      const GpuProgram program(me.runtime, me.gpu);
      const GpuVector first(program, {1});
      const GpuVector second(program, {2});
      // The ranks of the pair have then used the buffer more often than the other.
      if (me.rank != 0)
        program.wait(me.runtime.submit(bucket_of(first, second, "", pair), Then::kWait));
      program.wait(me.runtime.submit(bucket_of(first, second, ""), Then::kWait));
      CHECK(second.read() == Floats{10});
      CHECK((me.gpu.network().calls().back().registered_offset >= 0) == one.first);
    });
  }
}

TEST_CASE("a half type is rounded once, and sends a ring's bytes unless ranks share a network") {
  constexpr std::size_t kCount = 4096;
  constexpr std::size_t kRingBytes = kCount * 2 * 3 / 4 * sizeof(std::uint16_t);
  const std::map<std::vector<int>, std::size_t> bytes_by_hosts{
      {{0, 0, 0, 0}, kRingBytes}, {{0, 1, 2, 3}, kRingBytes}, {{0, 0, 2, 2}, 2 * kRingBytes}};
  for (const auto& one : bytes_by_hosts) {
    GpuWorld{one.first, {{"ROUNDEL_GPU_BUFFER_SIZE", "8K"}}}.run([&](GpuRank me) {
      const GpuProgram program(me.runtime, me.gpu);
      std::vector<Bytes> terms;
      // 256 + 1 + 1 + 0 is 258, and adding in bfloat16 loses both ones in most orders.
      for (const std::uint16_t bits : std::array<std::uint16_t, 4>{0x4380, 0x3F80, 0x3F80, 0}) {
        const std::vector values(kCount, bits);
        const auto bytes = std::as_bytes(std::span(values));
        terms.emplace_back(bytes.begin(), bytes.end());
      }
      const Bytes& own = terms[static_cast<std::size_t>(me.rank)];
      const std::shared_ptr<std::byte> memory = program.allocate(own.size());
      program.upload(own.data(), own.size(), memory.get());
      Request request;
      request.kind = Kind::kAllreduce;
      request.operands.push_back(
          {{memory.get(), DType::kBFloat16, {kCount}, {1}}, {}, {}, program.ordinal()});
      program.wait(me.runtime.submit(request, Then::kWait));
      CHECK(program.download(memory.get(), own.size()) ==
            expected_reduction(DType::kBFloat16, {ReduceOp::kSum}, terms));
      CHECK(me.gpu.counts[Counted::kSentBytes] == one.second);
    });
  }
}

TEST_CASE("a host that runs far ahead of its device leaves NCCL to the launch thread") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector zero(program, {0});
    std::promise<void> gate = me.gpu.queue_of(nullptr)->hold();
    for (int call = 0; call < 130; ++call) program.wait(me.runtime.submit(zero.sum(), Then::kWait));
    CHECK(me.gpu.counts[Counted::kHandOvers] == 3);  // the first, and those beyond 128
    gate.set_value();
    program.synchronize();
    program.wait(me.runtime.submit(zero.sum(), Then::kWait));
    CHECK(me.gpu.counts[Counted::kHandOvers] == 3);
  });
}

TEST_CASE("launches keep one order as process sets begin and cease to have work at once") {
  GpuWorld{{0, 0, 0}, {{"ROUNDEL_GPU_BUFFER_SIZE", "1K"}}}.run([](GpuRank me) {
    const int pair = me.runtime.add_process_set({0, 1});
    const GpuProgram program(me.runtime, me.gpu);
    std::minstd_rand random(static_cast<unsigned>(me.rank) + 1);
    for (int turn = 0; turn < 4; ++turn) {
      const GpuVector zero(program, {0});
      for (int call = 0; call < 34; ++call)
        program.wait(me.runtime.submit(zero.sum(), Then::kWait));
      const std::array ones{GpuVector(program, {1}), GpuVector(program, {1})};
      std::vector requests{ones[0].sum()};
      if (me.rank < 2)
        requests.insert(requests.begin() + (me.rank + turn) % 2, ones[1].sum({}, pair));
      std::vector<Work> works;
      for (const Request& request : requests) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
        works.push_back(me.runtime.submit(request, Then::kCompute));
      }
      for (const Work& work : works) program.wait(work);
      CHECK(ones[0].read() == Floats{3});
      CHECK(ones[1].read() == Floats{me.rank < 2 ? 2.0F : 1.0F});
    }
  });
}

}  // namespace roundel::test
