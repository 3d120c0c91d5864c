// Collectives in CUDA graphs, on simulated GPUs.
#include <doctest/doctest.h>

#include "runtime/api/captured_graph.hpp"
#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

using doctest::Contains;
using Floats = std::vector<float>;

/// A program that captures graphs on a stream of its own, and replays them on the default one.
struct Capturer {
  /// A graph, which the destructor destroys.
  struct Graph {
    std::shared_ptr<SimulatedGraph> simulated;
    CapturedGraph collectives;
  };

  Graph capture(const std::function<void()>& work) const {
    program.synchronize();
    SimulatedGraph& graph = me.gpu.begin_capture(stream.handle());
    work();
    me.gpu.end_capture(graph);
    return {{&graph, [&gpu = me.gpu](SimulatedGraph* one) { gpu.destroy_graph(*one); }},
            CapturedGraph(me.runtime)};
  }

  void replay(Graph& graph) const {
    graph.collectives.before_replay(me.runtime);
    graph.simulated->replay(*me.gpu.queue_of(nullptr));
    graph.collectives.after_replay(me.runtime, nullptr);
  }

  [[nodiscard]] Work start(Request request) const {
    request.stream = stream.handle();
    return me.runtime.submit(std::move(request), Then::kCompute);
  }
  void wait(const Work& work) const {
    work.wait();
    work.operation->stream_sync->make_stream_wait(stream.handle());
  }
  void run(const Request& request) const { wait(start(request)); }
  void warm_up(int set = 0) const {
    const GpuVector zero(program, {0});
    program.wait(me.runtime.submit(zero.sum({}, set), Then::kWait));
  }

  GpuRank me;
  GpuProgram program{me.runtime, me.gpu};
  gpu::Stream stream{program.stream().device()};
};

const Environment kSmallBuffer{{"ROUNDEL_GPU_BUFFER_SIZE", "2K"}};

/// Runs `body`, and then a barrier so that every rank has destroyed its graphs before any shuts
/// down. A communicator that a graph still uses is left open, which would count as a leak.
void run_with_graphs(const GpuWorld& world, const std::function<void(GpuRank)>& body) {
  world.run([&body](GpuRank me) {
    body(me);
    me.runtime.submit({}, Then::kWait).wait();
  });
}

}  // namespace

TEST_CASE("persistent buckets run at each replay and not at the capture, between eager starts") {
  for (const std::size_t size : {1U, 3U}) {
    run_with_graphs({std::vector<int>(size), kSmallBuffer}, [size](GpuRank me) {
      const Capturer gpu{me};
      std::vector<GpuVector> tensors;
      while (tensors.size() < 4) tensors.emplace_back(gpu.program, Floats(300, 1));
      std::vector<PreparedOperation> buckets;
      for (const std::size_t first : {0U, 2U}) {
        Request request = tensors[first].sum(std::to_string(first));
        request.operands.push_back(tensors[first + 1].operand());
        request.prescale = 2;
        buckets.push_back(me.runtime.prepare(request));
      }
      const auto run_eagerly = [&] {
        for (PreparedOperation& bucket : buckets)
          gpu.program.wait(me.runtime.start(bucket, Then::kWait));
      };
      float expected = 1;
      const auto check_steps = [&](int steps) {
        for (int step = 0; step < steps; ++step) expected *= 2 * static_cast<float>(size);
        for (const GpuVector& tensor : tensors) CHECK(tensor.read() == Floats(300, expected));
      };
      run_eagerly();
      Capturer::Graph graph = gpu.capture([&] {
        std::vector<Work> works;
        works.reserve(buckets.size());
        for (PreparedOperation& bucket : buckets) {
          works.push_back(me.runtime.start(bucket, Then::kCompute, gpu.stream.handle()));
        }
        for (const Work& work : works) gpu.wait(work);
        CHECK(works[0].operation->stream_sync->is_in_use());
      });
      check_steps(1);
      gpu.replay(graph);
      gpu.replay(graph);
      run_eagerly();
      gpu.replay(graph);
      check_steps(4);
    });
  }
}

TEST_CASE("one graph holds a gather, a scatter and a tensor with gaps, of two process sets") {
  run_with_graphs({{0, 0, 0}, kSmallBuffer}, [](GpuRank me) {
    const Capturer gpu{me};
    const int pair = me.runtime.add_process_set({1, 2});
    gpu.warm_up();
    if (me.rank != 0) gpu.warm_up(pair);
    const GpuVector part(gpu.program, {static_cast<float>(me.rank)});
    const GpuVector whole(gpu.program, Floats(3));
    Capturer::Graph graph = gpu.capture([&] {
      Request request = part.sum();
      request.kind = Kind::kAllgather;
      request.has_outputs = true;
      request.operands[0].output = whole.operand().input;
      gpu.run(request);
      Request ends = whole.sum({}, pair);
      ends.operands[0].input.shape = {2};
      ends.operands[0].input.strides = {2};
      if (me.rank != 0) gpu.run(ends);
      request.kind = Kind::kReducescatter;
      std::swap(request.operands[0].input, *request.operands[0].output);
      gpu.run(request);
    });
    for (int replay = 0; replay < 2; ++replay) gpu.replay(graph);
    // The pair doubles both ends, so the ranks' sum is 5 times an end and 3 times the middle.
    CHECK(part.read()[0] == Floats{0, 9, 50}[static_cast<std::size_t>(me.rank)]);
  });
}

TEST_CASE("a replay comes after what its rank has submitted, though that is not yet launched") {
  run_with_graphs({{0, 0}, kSmallBuffer}, [](GpuRank me) {
    const Capturer gpu{me};
    gpu.warm_up();
    const GpuVector replayed(gpu.program, {1});
    Capturer::Graph graph = gpu.capture([&] { gpu.run(replayed.sum()); });
    for (std::size_t count = 1; count <= 10; ++count) {
      const GpuVector eager(gpu.program, Floats(count, 1));
      const Work work = me.runtime.submit(eager.sum(), Then::kCompute);
      gpu.replay(graph);
      gpu.program.wait(work);
      CHECK(eager.read() == Floats(count, 2));
    }
    CHECK(replayed.read() == Floats{1024});
  });
}

TEST_CASE("a graph's fusion buffer passes to the next once the graph is destroyed") {
  run_with_graphs({{0, 0}, kSmallBuffer}, [](GpuRank me) {
    const Capturer gpu{me};
    gpu.warm_up();
    const GpuVector first(gpu.program, {1});
    const GpuVector second(gpu.program, {1});
    Request bucket = first.sum();
    bucket.operands.push_back(second.operand());
    const auto capture = [&] { return gpu.capture([&] { gpu.run(bucket); }); };
    const auto buffer = [&] { return me.gpu.network().calls().back().output; };
    const Capturer::Graph kept = capture();
    const void* const of_the_kept = buffer();
    std::set<const void*> halves;
    for (int graphs = 0; graphs < 6; ++graphs) {
      Capturer::Graph graph = capture();
      gpu.replay(graph);
      halves.insert(buffer());
    }
    CHECK(halves.size() == 2);
    CHECK_FALSE(halves.contains(of_the_kept));
    CHECK(second.read() == Floats{64});
  });
}

TEST_CASE("what a replay could not do is refused at the capture, and nothing is lost") {
  run_with_graphs({{0, 0}, kSmallBuffer}, [](GpuRank me) {
    const Capturer gpu{me};
    const GpuVector values(gpu.program, {1});
    const auto error_of = [&](const Request& request) {
      std::string error;
      gpu.capture([&] { error = message_of<std::exception>([&] { gpu.run(request); }); });
      return doctest::String(error.c_str());
    };
    CHECK(error_of(values.sum()) == Contains("run the step once before capturing it"));
    gpu.warm_up();
    Request request = values.sum();
    request.kind = Kind::kAllgather;
    CHECK(error_of(request) == Contains("the size of its result"));
    request = values.sum();
    request.op = ReduceOp::kAdasum;
    CHECK(error_of(request) == Contains("Adasum runs on the host"));
    Floats on_host{1};
    request = values.sum();
    request.operands.push_back(sum_of(on_host).operands[0]);
    CHECK(error_of(request) == Contains("some of its tensors are on the CPU"));

    const auto eagerly = [&] { me.runtime.submit(values.sum("x"), Then::kWait).wait(); };
    CHECK(
        (me.rank == 0 ? error_of(values.sum("x"))
                      : doctest::String(message_of<CollectiveError>(eagerly).c_str())) ==
        Contains("CUDA graph: rank 0 sent it inside a capture; rank 1 sent it outside a capture"));
    gpu.program.wait(me.runtime.submit(values.sum("x"), Then::kWait));
    CHECK(values.read() == Floats{2});
  });
  run_with_graphs({{0, 0}, {{"ROUNDEL_GPU_PATH", "host"}}}, [](GpuRank me) {
    const Capturer gpu{me};
    gpu.warm_up();
    const GpuVector values(gpu.program, {1});
    gpu.capture(
        [&] { CHECK_THROWS_WITH(gpu.run(values.sum()), Contains("go through host memory")); });
  });
}

TEST_CASE("a replay raises if a rank has joined, and works again afterwards") {
  run_with_graphs({{0, 0}, kSmallBuffer}, [](GpuRank me) {
    const Capturer gpu{me};
    gpu.warm_up();
    const GpuVector values(gpu.program, {1});
    Capturer::Graph graph = gpu.capture([&] { gpu.run(values.sum()); });
    if (me.rank == 0) {
      CHECK_THROWS_WITH_AS(gpu.replay(graph),
                           Contains("rank 1 has called join(), and a CUDA graph needs every rank"),
                           CollectiveError);
    }
    Request join;
    join.kind = Kind::kJoin;
    me.runtime.submit(join, Then::kWait).wait();
    gpu.replay(graph);
    CHECK(values.read() == Floats{2});
  });
}

TEST_CASE("ranks that replay different graphs are told so, and NCCL pairs nothing") {
  GpuWorld{{0, 0}, {{"ROUNDEL_DEADLOCK_SECONDS", "1"}, {"ROUNDEL_LOG_LEVEL", "fatal"}}, {}, true}
      .run([](GpuRank me) {
        const Capturer gpu{me};
        gpu.warm_up();
        const GpuVector values(gpu.program, {1});
        std::vector<Capturer::Graph> graphs;
        while (graphs.size() < 2) graphs.push_back(gpu.capture([&] { gpu.run(values.sum()); }));
        CHECK_THROWS_WITH_AS(gpu.replay(graphs[static_cast<std::size_t>(me.rank)]),
                             Contains("replay of CUDA graph 2"), CollectiveError);
        CHECK(me.gpu.violations().empty());
        CHECK(values.read() == Floats{1});
      });
}

TEST_CASE("shutdown does not wait for a graph that some rank keeps, which then refuses to replay") {
  GpuWorld{{0, 0}, kSmallBuffer, {}, true}.run([](GpuRank me) {
    const Capturer gpu{me};
    gpu.warm_up();
    const GpuVector values(gpu.program, {1});
    std::optional graph = gpu.capture([&] { gpu.run(values.sum()); });
    gpu.replay(*graph);
    if (me.rank == 0) graph.reset();
    me.runtime.shutdown();
    CHECK(values.read() == Floats{2});
    CHECK(me.gpu.violations().empty());
    if (graph) CHECK_THROWS_WITH_AS(gpu.replay(*graph), Contains("shut down"), CollectiveError);
  });
}

TEST_CASE("a failure during a replay frees the stream, and names the replay") {
  GpuWorld{{0, 0}, {{"ROUNDEL_LOG_LEVEL", "fatal"}}, {}, true}.run([](GpuRank me) {
    const Capturer gpu{me};
    gpu.warm_up();
    const GpuVector values(gpu.program, {1});
    Capturer::Graph graph = gpu.capture([&] { gpu.run(values.sum()); });
    std::promise<void> gate = me.gpu.queue_of(nullptr)->hold();
    gpu.replay(graph);
    me.runtime.submit({}, Then::kWait).wait();
    if (me.rank == 1) me.gpu.network().cut_off();
    gate.set_value();
    gpu.program.synchronize();
    CHECK_THROWS_WITH_AS(me.runtime.submit({}, Then::kWait).wait(),
                         Contains(me.rank == 1 ? "with the replay of CUDA graph 1 under way"
                                               : "rank 1 died or failed"),
                         CollectiveError);
  });
}

}  // namespace roundel::test
