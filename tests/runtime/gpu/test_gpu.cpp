// Operations on GPU tensors that succeed, on simulated GPUs.
#include <doctest/doctest.h>

#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

using Floats = std::vector<float>;

void check_sum_of_ones(GpuRank me) {
  const GpuProgram program(me.runtime, me.gpu);
  const GpuVector ones(program, {1, 1});
  program.wait(me.runtime.submit(ones.sum(), Then::kWait));
  CHECK(ones.read() == Floats(2, static_cast<float>(me.runtime.placement().size)));
}

/// Reduces one element from each rank, and checks the result against the oracle.
void check_arithmetic(GpuRank me, DType dtype, ReduceOp op, const std::vector<Bytes>& terms,
                      double prescale = 1, double postscale = 1) {
  const GpuProgram program(me.runtime, me.gpu);
  const Bytes& own = terms[static_cast<std::size_t>(me.rank)];
  const std::shared_ptr<std::byte> memory = program.allocate(own.size());
  program.upload(own.data(), own.size(), memory.get());
  Request request;
  request.kind = Kind::kAllreduce;
  request.op = op;
  request.prescale = prescale;
  request.postscale = postscale;
  request.operands.push_back({{memory.get(), dtype, {}, {}}, {}, {}, program.ordinal()});
  program.wait(me.runtime.submit(request, Then::kWait));
  CHECK(same_elements(dtype, program.download(memory.get(), own.size()),
                      expected_reduction(dtype, {op, prescale, postscale}, terms)));
}

template <typename Bits>
std::vector<Bytes> elements(std::initializer_list<Bits> each) {
  std::vector<Bytes> terms;
  for (const Bits& bits : each) {
    const auto bytes = std::as_bytes(std::span(&bits, 1));
    terms.emplace_back(bytes.begin(), bytes.end());
  }
  return terms;
}

}  // namespace

TEST_CASE("a rank takes the GPU of its local rank, among those that it can see") {
  struct Expected {
    std::vector<int> hosts;
    std::size_t visible;
    std::vector<int> ordinals;
  };
  for (const Expected& expected : {Expected{{0, 0, 0}, 4, {0, 1, 2}},
                                   {{0, 1, 0, 1}, 2, {0, 0, 1, 1}},
                                   {{0, 0, 0}, 1, {0, 0, 0}},
                                   {{0, 0, 0}, 2, {0, 1, 0}},
                                   {{0, 0}, 0, {kHost, kHost}}}) {
    const auto configure = [&](int /*rank*/, Simulation& setup) {
      setup.visible_gpus.resize(expected.visible);
    };
    GpuWorld{expected.hosts, {}, configure}.run([&](GpuRank me) {
      CHECK(me.runtime.binding().choose() == expected.ordinals[static_cast<std::size_t>(me.rank)]);
      CHECK(me.gpu.contexts().empty());
    });
  }
}

TEST_CASE("ranks that the scheduler shows one GPU each use NCCL") {
  const auto configure = [](int rank, Simulation& setup) {
    setup.visible_gpus = {"GPU-" + std::to_string(rank)};
  };
  GpuWorld{.configure = configure}.run([](GpuRank me) {
    check_sum_of_ones(me);
    CHECK(me.runtime.uses_nccl());
  });
}

TEST_CASE("the GPU that the program has made current is the rank's") {
  GpuWorld{}.run([](GpuRank me) {
    me.gpu.set_device(4 - me.rank);
    check_sum_of_ones(me);
    CHECK(me.gpu.contexts() == std::set{4 - me.rank});
  });
}

TEST_CASE("a thread that has no device submits on the rank's, and touches no other") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector ones(program, {1});
    std::thread([&] { program.wait(me.runtime.submit(ones.sum(), Then::kWait)); }).join();
    CHECK(ones.read() == Floats{2});
  });
}

TEST_CASE("a job of CPU tensors never loads CUDA") {
  auto transports = thread_transports({0});
  const auto runtime =
      std::make_shared<Runtime>(std::move(transports[0]), Environment{},
                                []() -> gpu::Api& { throw std::logic_error("loaded"); });
  Floats values{3};
  CHECK_NOTHROW(runtime->submit(sum_of(values), Then::kWait).wait());
  CHECK_NOTHROW(runtime->shutdown());
}

TEST_CASE("161 tensors take one kernel to pack, one call of NCCL's and one kernel to unpack") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    std::vector<GpuVector> tensors;
    Request request;
    request.kind = Kind::kAllreduce;
    request.op = ReduceOp::kAverage;
    for (std::size_t count = 1; count <= 161; ++count) {
      const Floats values(count, static_cast<float>(me.rank));
      request.operands.push_back(tensors.emplace_back(program, values).operand());
    }
    for (int step = 0; step < 2; ++step) program.wait(me.runtime.submit(request, Then::kWait));
    CHECK(tensors.back().read() == Floats(161, 0.5));
    CHECK(me.gpu.counts[Counted::kKernels] == 4);
    const std::vector<NcclCall> calls = me.gpu.network().calls();
    REQUIRE(calls.size() == 2);
    // Each length is rounded up to 16 elements, so that every tensor is aligned.
    CHECK(calls[0].count == 16 * 16 * (10 * 11 / 2) + 176);
    CHECK(me.gpu.counts[Counted::kNarrowRuns] == 0);
    CHECK(calls[0].registered_offset == 0);
    CHECK(calls[1].registered_offset == 32 << 20);
  });
}

TEST_CASE("a lone tensor is scaled where it lies, and NCCL gets a plain sum") {
  GpuWorld{.environment = {{"ROUNDEL_GPU_BUFFER_SIZE", "1K"}}}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector large(program, Floats(5000, static_cast<float>(me.rank)));
    Request request = large.sum();
    request.op = ReduceOp::kAverage;
    program.wait(me.runtime.submit(request, Then::kWait));
    CHECK(large.read() == Floats(5000, 0.5));
    CHECK(me.gpu.counts[Counted::kKernels] == 1);
    const std::vector<NcclCall> calls = me.gpu.network().calls();
    REQUIRE(calls.size() == 1);
    CHECK(calls[0].input == large.operand().input.data);
    CHECK(calls[0].output == calls[0].input);
    CHECK(calls[0].op == gpu::nccl::Op::kSum);
  });
}

TEST_CASE("NCCL gathers and scatters in the caller's own tensors, with no room for any other") {
  const auto configure = [](int /*rank*/, Simulation& setup) { setup.capacity = 64'000; };
  GpuWorld{{0, 0}, {{"ROUNDEL_GPU_BUFFER_SIZE", "1K"}}, configure}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector part(program, Floats(5000, static_cast<float>(me.rank + 1)));
    const GpuVector whole(program, Floats(10'000));
    Request request = part.sum();
    request.kind = Kind::kAllgather;
    request.has_outputs = true;
    request.operands[0].output = whole.operand().input;
    program.wait(me.runtime.submit(request, Then::kWait));
    request.kind = Kind::kReducescatter;
    request.operands[0].input = whole.operand().input;
    request.operands[0].output = part.operand().input;
    program.wait(me.runtime.submit(request, Then::kWait));
    CHECK(part.read() == Floats(5000, static_cast<float>(2 * (me.rank + 1))));
    CHECK(me.gpu.counts[Counted::kKernels] == 0);
    const std::vector<NcclCall> calls = me.gpu.network().calls();
    REQUIRE(calls.size() == 2);
    CHECK(calls[0].input == part.operand().input.data);
    CHECK(calls[0].output == whole.operand().input.data);
    CHECK(calls[1].input == calls[0].output);
    CHECK(calls[1].output == calls[0].input);
  });
}

TEST_CASE("tensors of several owners are shared in one allgather of NCCL's") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    std::vector<GpuVector> tensors;
    Request request;
    request.kind = Kind::kAllgather;
    request.has_outputs = true;
    for (std::size_t count = 1; count <= 20; ++count) {
      const Floats values(count, static_cast<float>(me.rank));
      request.operands.push_back(tensors.emplace_back(program, values).operand());
      request.operands.back().peer = static_cast<int>(count % 2);
    }
    program.wait(me.runtime.submit(request, Then::kWait));
    CHECK(tensors[18].read() == Floats(19, 1));
    CHECK(tensors[19].read() == Floats(20, 0));
    CHECK(me.gpu.counts[Counted::kKernels] == 2);
    CHECK(me.gpu.network().calls().size() == 1);
  });
}

TEST_CASE(
    "a lone tensor is not packed for an average of three either, but scaled again afterwards") {
  GpuWorld{.hosts = {0, 0, 0}}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector lone(program, Floats(5000, static_cast<float>(me.rank)));
    Request request = lone.sum();
    request.op = ReduceOp::kAverage;
    program.wait(me.runtime.submit(request, Then::kWait));
    CHECK(lone.read() == Floats(5000, 1));
    CHECK(me.gpu.counts[Counted::kKernels] == 2);
    CHECK(me.gpu.network().calls().at(0).output == lone.operand().input.data);
  });
}

TEST_CASE("tensors that are ready together fuse, but a grouped call's bits do not depend on it") {
  GpuWorld{.hosts = {0, 0, 0}}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    std::mt19937 random(static_cast<unsigned>(me.rank));
    Floats values(320);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    const auto sum_of_grouped_call = [&](std::size_t bystanders) {
      const GpuVector first(program, values);
      const GpuVector second(program, values);
      Request grouped = first.sum("group");
      grouped.operands.push_back(second.operand());
      std::vector<GpuVector> others;
      others.reserve(bystanders);
      for (std::size_t i = 0; i < bystanders; ++i) others.emplace_back(program, values);
      std::vector<Work> works{me.runtime.submit(grouped, Then::kWait)};
      for (const GpuVector& other : others) {
        works.push_back(me.runtime.submit(other.sum(std::to_string(works.size())), Then::kWait));
      }
      for (const Work& work : works) program.wait(work);
      return second.read();
    };
    const Floats alone = sum_of_grouped_call(0);
    // The coordinator's tick can split a round, so fusion gets several chances.
    for (int attempt = 0; attempt < 5; ++attempt) CHECK(sum_of_grouped_call(4) == alone);
    const std::vector<NcclCall> calls = me.gpu.network().calls();
    CHECK(std::any_of(calls.begin(), calls.end(),
                      [&](const NcclCall& call) { return call.count == 4 * values.size(); }));
  });
}

TEST_CASE("NCCL's own arithmetic does not show through") {
  GpuWorld{.hosts = {0, 0, 0}}.run([](GpuRank me) {
    using Half = std::uint16_t;
    // Three times 60000; three times the least subnormal; 256 + 1 + 1.
    check_arithmetic(me, DType::kFloat16, ReduceOp::kAverage,
                     elements<Half>({0x7B53, 0x7B53, 0x7B53}));
    check_arithmetic(me, DType::kFloat16, ReduceOp::kAverage, elements<Half>({1, 1, 1}));
    check_arithmetic(me, DType::kBFloat16, ReduceOp::kSum,
                     elements<Half>({0x4380, 0x3F80, 0x3F80}));
    check_arithmetic(me, DType::kInt8, ReduceOp::kAverage, elements<std::int8_t>({127, 127, 126}));
    for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
      check_arithmetic(me, DType::kFloat32, op, elements<float>({1, NAN, -1}));
    }
  });
}

TEST_CASE("a half average keeps scale factors that cancel its division") {
  // 3 and 5 in each type. With factors that are powers of two, every result is exact.
  const std::map<DType, std::vector<Bytes>> pairs{
      {DType::kFloat16, elements<std::uint16_t>({0x4200, 0x4500})},
      {DType::kBFloat16, elements<std::uint16_t>({0x4040, 0x40A0})}};
  for (const std::size_t size : {2U, 4U}) {
    GpuWorld{.hosts = std::vector<int>(size), .environment = {{"ROUNDEL_NCCL_HALF_SUMS", "1"}}}.run(
        [&](GpuRank me) {
          for (const auto& [dtype, pair] : pairs) {
            std::vector<Bytes> terms;
            while (terms.size() < size) terms.push_back(pair[terms.size() % 2]);
            for (const double prescale : {0.5, 1.0, 2.0, 4.0}) {
              for (const double postscale : {0.5, 1.0, 2.0, 4.0}) {
                CAPTURE(prescale);
                CAPTURE(postscale);
                check_arithmetic(me, dtype, ReduceOp::kAverage, terms, prescale, postscale);
              }
            }
          }
        });
  }
}

TEST_CASE("each release of NCCL serves two process sets, and no rank touches another's GPU") {
  for (const int version : {21403, 21806, 21903, 22105, 22203, 22304, 22403, 22501, 22602, 23007}) {
    const auto configure = [version](int /*rank*/, Simulation& setup) {
      setup.nccl_version = version;
    };
    GpuWorld{{0, 0, 0}, {}, configure}.run([version](GpuRank me) {
      CAPTURE(version);
      const int pair = me.runtime.add_process_set({1, 2});
      const GpuProgram program(me.runtime, me.gpu);
      const GpuVector rows(program, {1, 1, 1});
      Request alltoall = rows.sum();
      alltoall.kind = Kind::kAlltoall;
      program.wait(me.runtime.submit(alltoall, Then::kWait));
      if (me.rank != 0) program.wait(me.runtime.submit(rows.sum({}, pair), Then::kWait));
      program.wait(me.runtime.submit(rows.sum(), Then::kWait));
      CHECK(rows.read() == Floats(3, 5));
      CHECK(me.gpu.contexts() == std::set{me.rank});
    });
  }
}

TEST_CASE("ranks that are each given a host of their own can share a GPU through NCCL") {
  const auto configure = [](int rank, Simulation& setup) {
    setup.visible_gpus = {"one"};
    setup.nccl_host = std::to_string(rank);
  };
  GpuWorld{{0, 0}, {{"ROUNDEL_GPU_PATH", "nccl"}}, configure}.run([](GpuRank me) {
    check_sum_of_ones(me);
    CHECK(me.runtime.uses_nccl());
  });
}

TEST_CASE("the host goes on while the device is busy") {
  GpuWorld world;
  SUBCASE("through NCCL") {}
  SUBCASE("alone") { world.hosts = {0}; }
  world.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector values(program, {1});
    std::promise<void> gate = me.gpu.queue_of(nullptr)->hold();
    for (int step = 0; step < 10; ++step) {
      Request request = values.sum();
      request.postscale = 2.0 / me.runtime.placement().size;
      const Work work = me.runtime.submit(request, Then::kCompute);
      program.wait(work);
      CHECK(work.operation->stream_sync->is_in_use());
    }
    gate.set_value();
    CHECK(values.read() == Floats{1024});
  });
}

TEST_CASE("a result that nobody takes is freed") {
  GpuWorld{}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    const GpuVector rows(program, {1, 2});
    Request request = rows.sum();
    request.kind = Kind::kAllgather;
    const Work work = me.runtime.submit(request, Then::kWait);
    program.wait(work);
    CHECK(work.operation->result.shape == std::vector<std::int64_t>{4});
  });
}

TEST_CASE("where NCCL cannot be used, tensors are staged after one warning with the cause") {
  const std::map<std::string, std::function<void(int, Simulation&)>> causes{
      {"ranks 0-2 share one GPU (the Simulated GPU at a0)",
       [](int /*rank*/, Simulation& setup) { setup.visible_gpus.resize(1); }},
      {"ranks 1-2 have no NCCL",
       [](int rank, Simulation& setup) { setup.nccl_version *= rank == 0 ? 1 : 0; }},
      {"ranks 0-1 have 2.28.9; rank 2 has 2.29.9",
       [](int rank, Simulation& setup) { setup.nccl_version += rank == 2 ? 100 : 0; }}};
  for (const auto& cause : causes) {
    const std::string log = log_of([&] {
      GpuWorld{{0, 0, 0}, {}, cause.second}.run([](GpuRank me) {
        check_sum_of_ones(me);
        check_sum_of_ones(me);
        const int pair = me.runtime.add_process_set({1, 2});
        const GpuProgram program(me.runtime, me.gpu);
        const GpuVector one(program, {1});
        if (me.rank != 0) program.wait(me.runtime.submit(one.sum({}, pair), Then::kWait));
        CHECK_FALSE(me.runtime.uses_nccl());
      });
    });
    INFO(log);
    CHECK(log.find(cause.first) != std::string::npos);
    CHECK(std::count(log.begin(), log.end(), '\n') == 1);
  }
}

}  // namespace roundel::test
