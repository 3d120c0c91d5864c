// Counts what the buckets of one step of ResNet-50 ask of the GPU and of the other ranks.
// docs/gpu.md quotes these counts.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <numeric>

#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

constexpr int kRanks = 4;
constexpr int kSteps = 12;

/// The number of elements in each parameter, in the order of the forward pass.
std::vector<std::size_t> resnet50() {
  std::vector<std::size_t> counts;
  const auto convolve = [&](std::size_t inputs, std::size_t outputs, std::size_t size) {
    counts.insert(counts.end(), {inputs * outputs * size * size, outputs, outputs});
  };
  std::size_t channels = 64;
  convolve(3, channels, 7);
  for (std::size_t width = 64; const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block, channels = 4 * width) {
      convolve(channels, width, 1);
      convolve(width, width, 3);
      convolve(width, 4 * width, 1);
      if (block == 0) convolve(channels, 4 * width, 1);
    }
    width *= 2;
  }
  counts.insert(counts.end(), {channels * 1000, 1000});
  return counts;
}

/// The gradients' addresses are made up, since nothing reads them.
std::vector<PreparedOperation> buckets_of(GpuRank me, int ordinal, DType dtype, ReduceOp op) {
  const std::vector<std::size_t> counts = resnet50();
  REQUIRE(counts.size() == 161);
  REQUIRE(std::reduce(counts.begin(), counts.end()) == 25'557'032);
  std::vector<PreparedOperation> buckets;
  Request request;
  request.kind = Kind::kAllreduce;
  request.op = op;
  for (std::size_t index = counts.size(); index-- > 0;) {
    void* const address = reinterpret_cast<void*>((index + 1) << 30);  // NOLINT(*-int-to-ptr)
    const TensorView gradient{address, dtype, {static_cast<std::int64_t>(counts[index])}, {1}};
    request.operands.push_back({gradient, {}, std::to_string(index), ordinal});
    if (index != 0 && bytes_of(request) < me.runtime.settings().bucket_size) continue;
    request.name = fmt::format("bucket {}", buckets.size());
    buckets.push_back(me.runtime.prepare(request));
    request.operands.clear();
  }
  return buckets;
}

/// The fewest messages that this rank sends in `action`. The coordinator's tick can add a round.
std::size_t fewest_messages(GpuRank me, const std::function<void()>& action) {
  std::size_t fewest = SIZE_MAX;
  for (int step = 0; step < kSteps; ++step) {
    const std::size_t before = messages_sent_by(me.transport);
    action();
    fewest = std::min(fewest, messages_sent_by(me.transport) - before);
  }
  return fewest;
}

/// Rank 0's counts for a step in steady state, in words.
std::string counts_of_step(DType dtype, ReduceOp op) {
  std::string words;
  const auto configure = [](int /*rank*/, Simulation& setup) { setup.only_counts = true; };
  GpuWorld{std::vector<int>(kRanks), {{"ROUNDEL_SHARED_MEMORY", "0"}}, configure}.run(
      [&](GpuRank me) {
        const GpuProgram program(me.runtime, me.gpu);
        std::vector<PreparedOperation> buckets = buckets_of(me, program.ordinal(), dtype, op);
        const std::size_t in_one_exchange =
            fewest_messages(me, [&] { me.runtime.submit({}, Then::kWait).wait(); });
        std::size_t new_events = SIZE_MAX;
        const Counts& counts = me.gpu.counts;
        const std::size_t messages = fewest_messages(me, [&] {
          me.gpu.synchronize();
          std::this_thread::sleep_for(std::chrono::milliseconds(15));  // the forward pass
          me.gpu.counts.clear();
          for (PreparedOperation& bucket : buckets) {
            program.wait(me.runtime.start(bucket, Then::kWait));
          }
          new_events = std::min(new_events, counts[Counted::kNewEvents]);
        });
        if (me.rank != 0) return;
        const auto megabytes = [&](Counted what) { return static_cast<double>(counts[what]) / 1e6; };
        words = fmt::format(
            "{} buckets: {} exchanges, {} hand-overs; {} NCCL calls in {} launches send {:.1f} MB; "
            "{} kernels write {:.1f} MB; {} new events, {} records and waits",
            buckets.size(), messages / in_one_exchange, counts[Counted::kHandOvers],
            counts[Counted::kNcclCalls], counts[Counted::kNcclLaunches],
            megabytes(Counted::kSentBytes), counts[Counted::kKernels],
            megabytes(Counted::kKernelBytes), new_events, counts[Counted::kEventCalls]);
      });
  return words;
}

}  // namespace

TEST_CASE("the counts of a step of ResNet-50") {
  CHECK(counts_of_step(DType::kFloat32, ReduceOp::kAverage) == "A");
  CHECK(counts_of_step(DType::kFloat32, ReduceOp::kSum) == "S");
  CHECK(counts_of_step(DType::kBFloat16, ReduceOp::kAverage) == "B");
}

}  // namespace roundel::test
