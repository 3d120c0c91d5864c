// join(): ranks that have run out of data take part in the others' operations without any.
#include <doctest/doctest.h>

#include <cstring>
#include <latch>

#include "tests/ops/conformance/conformance.hpp"
#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

int join(Runtime& runtime) {
  Request request;
  request.kind = Kind::kJoin;
  const Work work = runtime.submit(std::move(request), Then::kWait);
  work.wait();
  return work.operation->last_to_join;
}

}  // namespace

TEST_CASE("ranks call join() one by one, on every path, and again in another order") {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0, 0}, {0, 1, 2, 3}, {0, 0, 2, 2}}) {
    run_ranks(hosts, {}, [](Runtime& runtime) {
      for (int epoch = 0; epoch < 4; ++epoch) {
        const int position = (runtime.placement().rank + epoch) % 4;
        for (int step = 0; step < 3 * position; ++step) {
          const int not_joined = 3 - step / 3;
          std::vector<float> named(20'000, 1);
          std::vector<float> unnamed{1};
          std::vector<float> rows(2, 1);
          const Work early = runtime.submit(sum_of(named, "named"), Then::kCompute);
          runtime.submit(sum_of(unnamed), Then::kWait).wait();
          Request gather = sum_of(rows);
          gather.kind = Kind::kAllgather;
          const Work gathered = runtime.submit(gather, Then::kWait);
          gathered.wait();
          early.wait();
          CHECK(named.back() == not_joined);
          CHECK(unnamed[0] == not_joined);
          CHECK(gathered.operation->result.shape[0] == 2 * not_joined);
          CHECK(early.operation->absent.size() == 4 - not_joined);
        }
        CHECK(join(runtime) == (7 - epoch) % 4);
      }
    });
  }
}

TEST_CASE("a joined rank is left out of Min, Max and Product, on every path") {
  for (const std::vector<int>& hosts : {std::vector{0, 0}, {0, 0, 0}, {0, 1, 2}, {0, 0, 2}}) {
    run_ranks(hosts, {}, [](Runtime& runtime) {
      if (runtime.placement().rank != 1) check_without_rank_1(runtime);
      join(runtime);
    });
  }
  for (const char* path : {"nccl", "host"}) {
    GpuWorld{.hosts = {0, 0, 0}, .environment = {{"ROUNDEL_GPU_PATH", path}}}.run([](GpuRank me) {
      if (me.rank != 1) {
        const GpuProgram program(me.runtime, me.gpu);
        check_without_rank_1(me.runtime, &program);
      }
      join(me.runtime);
    });
  }
}

TEST_CASE("a prescale factor does not bring a joined rank back into a reduction") {
  run_ranks({0, 0}, {}, [](Runtime& runtime) {
    if (runtime.placement().rank == 0) {
      std::vector<float> values{5};
      Request request = sum_of(values);
      request.op = ReduceOp::kProduct;
      request.prescale = 2;
      CHECK_THROWS_WITH_AS(runtime.submit(request, Then::kWait).wait(),
                           doctest::Contains("rank 1 has called join(), and a Product with a"),
                           CollectiveError);
      request.op = ReduceOp::kMin;
      request.prescale = 0;
      runtime.submit(request, Then::kWait).wait();
      CHECK(values[0] == 0);
    }
    join(runtime);
  });
}

TEST_CASE("with outputs, a joined rank takes part in a reducescatter, and fails an allgather") {
  GpuWorld{}.run([](GpuRank me) {
    if (me.rank == 0) {
      const GpuProgram program(me.runtime, me.gpu);
      const GpuVector whole(program, {1, 2, 3, 4});
      const GpuVector part(program, {0, 0});
      Request request = whole.sum();
      request.kind = Kind::kReducescatter;
      request.has_outputs = true;
      request.operands[0].output = part.operand().input;
      program.wait(me.runtime.submit(request, Then::kWait));
      CHECK(part.read() == std::vector<float>{1, 2});

      request.kind = Kind::kAllgather;
      request.operands[0].input = part.operand().input;
      request.operands[0].output = whole.operand().input;
      CHECK_THROWS_WITH_AS(me.runtime.submit(request, Then::kWait).wait(),
                           doctest::Contains("rank 1 has called join(), so a part of the output"),
                           CollectiveError);
    }
    join(me.runtime);
  });
}

TEST_CASE("a rank in join() can submit nothing, and hears when another shuts down") {
  std::latch has_tried(1);
  run_ranks({0, 0}, {}, [&](Runtime& runtime) {
    if (runtime.placement().rank == 1) return has_tried.wait();
    Request request;
    request.kind = Kind::kJoin;
    const Work work = runtime.submit(request, Then::kWait);
    std::vector<float> values{1};
    CHECK_THROWS_WITH_AS(runtime.submit(sum_of(values), Then::kWait),
                         doctest::Contains("this rank is in join()"), UsageError);
    has_tried.count_down();
    CHECK_THROWS_WITH_AS(work.wait(), doctest::Contains("rank 1 has shut down"), CollectiveError);
  });
}

TEST_CASE("a joined rank makes its zeros on its GPU, although it has never used it") {
  for (const char* path : {"nccl", "host"}) {
    GpuWorld{.hosts = {0, 0, 0}, .environment = {{"ROUNDEL_GPU_PATH", path}}}.run([](GpuRank me) {
      if (me.rank != 1) {
        const GpuProgram program(me.runtime, me.gpu);
        const GpuVector first(program, std::vector<float>(301, 1));
        const GpuVector second(program, {2, 3, 4});
        std::vector<float> on_host{5};
        Request grouped = sum_of(on_host);
        grouped.operands.push_back(first.operand());
        grouped.operands.push_back(second.operand());
        program.wait(me.runtime.submit(grouped, Then::kWait));
        CHECK(first.read() == std::vector<float>(301, 2));
        CHECK(second.read() == std::vector<float>{4, 6, 8});
        CHECK(on_host[0] == 10);

        for (const Kind kind : {Kind::kAllgather, Kind::kReducescatter}) {
          Request request = second.sum();
          request.kind = kind;
          const Work work = me.runtime.submit(request, Then::kWait);
          program.wait(work);
          const Bytes bytes = program.result_of(*work.operation);
          std::vector<float> result(bytes.size() / sizeof(float));
          std::memcpy(result.data(), bytes.data(), bytes.size());
          const std::vector<float> own_total{me.rank == 0 ? 8.0F : 16.0F};
          CHECK(result ==
                (kind == Kind::kAllgather ? std::vector<float>{4, 6, 8, 4, 6, 8} : own_total));
        }
      }
      const int last = join(me.runtime);
      CHECK((last == 0 || last == 2));
    });
  }
}

}  // namespace roundel::test
