// The public DistributedOptimizer and persistent operations. It runs on any number of ranks.
#include <dlfcn.h>
#include <doctest/doctest.h>

#include <roundel/eigen.hpp>

#include "tests/runtime/api/job.hpp"

namespace roundel::test {
namespace {

/// Two parameters. The second fills a bucket, which therefore leaves before the step ends.
struct Model {
  static constexpr Eigen::Index kLarge = 5 << 20;

  [[nodiscard]] std::vector<Parameter> parameters() {
    return {parameter("small", small, small_gradient), parameter("large", large, large_gradient)};
  }

  Eigen::MatrixXd small = Eigen::MatrixXd::Constant(2, 3, roundel::rank());
  Eigen::MatrixXd small_gradient = small;
  Eigen::VectorXf large = Eigen::VectorXf::Zero(kLarge);
  Eigen::VectorXf large_gradient = large;
};

/// A function of the preloaded simulation of a GPU.
template <typename Function>
Function* simulated(const std::string& name) {
  void* const address = dlsym(RTLD_DEFAULT, ("simulated_" + name).c_str());
  REQUIRE(address != nullptr);
  return reinterpret_cast<Function*>(address);
}

}  // namespace

TEST_CASE_FIXTURE(Job, "a persistent allreduce reads its buffer anew at each start") {
  std::vector<int> values(2);
  Persistent sum = allreduce_init(std::span(values), {.op = ReduceOp::kSum});
  CHECK(sum.done());
  for (int step = 0; step < 4; ++step) {
    values = {rank, step};
    if (step % 2 == 0) {
      sum.run();
    } else {
      sum.start();
      CHECK_THROWS_AS(sum.start(), UsageError);
      sum.wait();
    }
    CHECK(values == std::vector{rank_sum(), step * size});
  }
  roundel::shutdown();
  roundel::init();
  CHECK_THROWS_WITH_AS(sum.run(), doctest::Contains("before shutdown()"), UsageError);
  const Persistent other = std::move(sum);
  CHECK_THROWS_AS(sum.run(), UsageError);  // NOLINT(bugprone-use-after-move): which is the test
}

TEST_CASE_FIXTURE(Job, "an optimizer follows moved matrices, and counts an unmarked one as zero") {
  Model model;
  DistributedOptimizer optimizer(model.parameters(), {.op = ReduceOp::kSum});
  optimizer.broadcast_parameters(size - 1);
  CHECK(model.small(1, 2) == size - 1);
  for (int step = 0; step < 3; ++step) {
    model.large_gradient.setConstant(7);
    if (step == 0 || (step == 1 && rank == 0)) optimizer.mark_ready(1);
    model.small_gradient = Eigen::MatrixXd(Eigen::MatrixXd::Constant(2, 3, rank + step));
    optimizer.mark_ready(0);
    optimizer.finish_step();
    CHECK(model.small_gradient(1, 2) == rank_sum() + size * step);
    CHECK(model.large_gradient(Model::kLarge - 1) == 7 * std::array{size, 1, 0}.at(step));
    CHECK(optimizer.has_gradient(1) == (step < 2));
  }
}

TEST_CASE_FIXTURE(Job, "ranks that run out of data count as zero, and then catch up") {
  std::array<double, 1> weight{};
  std::array<double, 1> gradient{};
  DistributedOptimizer optimizer({parameter("weight", std::span(weight), std::span(gradient))});
  optimizer.broadcast_parameters();
  for (int step = 0; step <= rank; ++step) {
    gradient[0] = size;
    optimizer.mark_ready(0);
    optimizer.finish_step();
    weight[0] += gradient[0];
  }
  CHECK(optimizer.join() == size - 1);
  CHECK(weight[0] == doctest::Approx(rank_sum() + size));
}

TEST_CASE_FIXTURE(Job, "an optimizer that is misused says how") {
  using doctest::Contains;
  Eigen::VectorXd weight(3);
  Eigen::VectorXd gradient = Eigen::VectorXd::Ones(3);
  const Parameter only = parameter("weight", weight, gradient);
  CHECK_THROWS_WITH_AS(DistributedOptimizer({only, only}), Contains("share memory"), UsageError);
  CHECK_THROWS_WITH_AS(DistributedOptimizer({only}, {.op = ReduceOp::kAdasum}),
                       Contains("op must be"), UsageError);
  CHECK_THROWS_WITH_AS(DistributedOptimizer({parameter("w", weight, weight)}),
                       Contains("'w' and 'w (gradient)'"), UsageError);
  DistributedOptimizer optimizer({only});
  CHECK_THROWS_WITH_AS(DistributedOptimizer({only}), Contains("its own Options::name"), UsageError);
  CHECK_THROWS_WITH_AS(optimizer.mark_ready(0), Contains("broadcast_parameters()"), UsageError);
  optimizer.broadcast_parameters();
  CHECK_THROWS_WITH_AS(optimizer.mark_ready(1), Contains("no parameter 1"), UsageError);
  gradient.resize(4);
  CHECK_THROWS_WITH_AS(optimizer.mark_ready(0), Contains("shape [4, 1]"), UsageError);
  gradient = Eigen::VectorXd::Ones(3);
  optimizer.mark_ready(0);
  CHECK_THROWS_WITH_AS(optimizer.mark_ready(0), Contains("already"), UsageError);
  CHECK_THROWS_WITH_AS(optimizer.join(), Contains("finish_step()"), UsageError);
  optimizer.finish_step();
  CHECK(gradient == Eigen::Vector3d::Ones());
}

// tests/runtime/api/test_on_gpu.py runs this one, with the simulation preloaded.
TEST_CASE_FIXTURE(Job, "calls on a GPU follow the stream, and the stream them" * doctest::skip()) {
  using Pair = std::array<float, 2>;
  simulated<int(int)>("set_device")(device().value_or(-1));
  void* const stream = simulated<void*()>("new_stream")();
  const Options options{.op = ReduceOp::kSum, .gpu = Gpu{device().value_or(-1), stream}};
  CHECK(options.gpu->device == rank);
  const auto copy = [&](Pair& to, Pair& from) {
    simulated<void(void*, void*, void*, std::size_t)>("copy")(stream, &to, &from, sizeof to);
  };
  Pair own{1, static_cast<float>(rank)};
  Pair buffer{};
  // The input comes late on the stream, and the result is read on it at once.
  const auto result_of = [&](const std::function<void()>& call) {
    simulated<void(void*, int)>("delay")(stream, 20);
    copy(buffer, own);
    call();
    Pair result{};
    copy(result, buffer);
    simulated<void(void*)>("synchronize")(stream);
    return result;
  };
  const Pair sum{static_cast<float>(size), static_cast<float>(rank_sum())};
  CHECK(result_of([&] { allreduce(std::span(buffer), options); }) == sum);
  CHECK(result_of([&] { broadcast(std::span(buffer), 1, options); }) == Pair{1, 1});
  Persistent persistent = allreduce_init(std::span(buffer), options);
  for (int start = 0; start < 2; ++start) CHECK(result_of([&] { persistent.run(); }) == sum);

  Pair weight{};
  DistributedOptimizer optimizer({parameter("weight", std::span(weight), std::span(buffer))},
                                 options);
  optimizer.broadcast_parameters();
  CHECK(result_of([&] {
          if (rank == 1) optimizer.mark_ready(0);
          optimizer.finish_step();
        }) == Pair{1, 1});
  CHECK_THROWS_WITH_AS(allgather(std::span(buffer), options), doctest::Contains("allgather_into()"),
                       UsageError);
  CHECK(result_of([&] { allgather_into(std::span(buffer).last(1), std::span(buffer), options); }) ==
        Pair{0, 1});

  const auto check_replays = [&](const std::function<void()>& calls) {
    void* const captured = simulated<void*(void*)>("begin_capture")(stream);
    calls();
    REQUIRE(simulated<bool(void*)>("end_capture")(captured));
    Graph graph;
    const auto launch = [&] { simulated<void(void*, void*)>("replay")(captured, stream); };
    for (const float term : {2.0F, 3.0F}) {
      own = {term, 1};
      CHECK(result_of([&] { graph.replay(stream, launch); }) == Pair{term * sum[0], sum[0]});
    }
    simulated<void(void*)>("destroy_graph")(captured);
  };
  check_replays([&] { persistent.run(); });
  check_replays([&] {
    optimizer.mark_ready(0);
    optimizer.finish_step();
  });
  CHECK(simulated<int()>("nccl_calls")() > 0);
  CHECK(std::string(simulated<const char*()>("violations")()) == "");
}

}  // namespace roundel::test
