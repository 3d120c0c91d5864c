// Counts what the buckets of one step of ResNet-50 ask of the GPU and of the other ranks.
// docs/gpu.md quotes these counts.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <numeric>

#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

constexpr int kCountedRanks = 4;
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

/// Lowers `fewest` to the messages that this rank sends in `action`. A tick, or a long wait for a
/// slow rank, adds a round now and then.
void count_messages(GpuRank me, std::size_t& fewest, const std::function<void()>& action) {
  const std::size_t before = messages_sent_by(me.transport);
  action();
  fewest = std::min(fewest, messages_sent_by(me.transport) - before);
}

/// Rank 0's counts for a step in steady state, in words.
std::string counts_of_step(DType dtype, ReduceOp op) {
  std::string words;
  const auto configure = [](int /*rank*/, Simulation& setup) { setup.only_counts = true; };
  GpuWorld{std::vector<int>(kCountedRanks), {{"ROUNDEL_SHARED_MEMORY", "0"}}, configure}.run(
      [&](GpuRank me) {
        const GpuProgram program(me.runtime, me.gpu);
        std::vector<PreparedOperation> buckets = buckets_of(me, program.ordinal(), dtype, op);
        std::size_t in_one_exchange = SIZE_MAX;
        std::vector<std::size_t> by_bucket(buckets.size(), SIZE_MAX);
        std::size_t new_events = SIZE_MAX;
        const Counts& counts = me.gpu.counts;
        for (int step = 0; step < kSteps; ++step) {
          me.gpu.drain();
          std::this_thread::sleep_for(std::chrono::milliseconds(15));  // the forward pass
          const auto barrier = [&] { me.runtime.submit({}, Then::kWait).wait(); };
          barrier();
          count_messages(me, in_one_exchange, barrier);
          me.gpu.counts.clear();
          for (std::size_t at = 0; at < buckets.size(); ++at) {
            count_messages(me, by_bucket[at],
                           [&] { program.wait(me.runtime.start(buckets[at], Then::kWait)); });
          }
          new_events = std::min(new_events, counts[Counted::kNewEvents]);
        }
        const std::size_t messages = std::reduce(by_bucket.begin(), by_bucket.end());
        if (me.rank != 0) return;
        const auto megabytes = [&](Counted what) {
          return static_cast<double>(counts[what]) / 1e6;
        };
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

// A ring among four ranks sends 1.5 times the 102.2 MB of float32, and half of that for bfloat16.
TEST_CASE("the counts of a step of ResNet-50") {
  CHECK(counts_of_step(DType::kFloat32, ReduceOp::kAverage) ==
        "6 buckets: 6 exchanges, 0 hand-overs; 6 NCCL calls in 6 launches send 153.3 MB; 12 "
        "kernels write 204.5 MB; 0 new events, 48 records and waits");
  CHECK(counts_of_step(DType::kFloat32, ReduceOp::kSum) ==
        "6 buckets: 6 exchanges, 0 hand-overs; 48 NCCL calls in 6 launches send 153.3 MB; 12 "
        "kernels write 2.5 MB; 0 new events, 48 records and waits");
  CHECK(counts_of_step(DType::kBFloat16, ReduceOp::kAverage) ==
        "3 buckets: 3 exchanges, 0 hand-overs; 45 NCCL calls in 10 launches send 76.7 MB; 15 "
        "kernels write 115.0 MB; 0 new events, 32 records and waits");
}

}  // namespace roundel::test
