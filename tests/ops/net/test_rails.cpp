// Reductions among more hosts than the conformance suite has threads for, and rails that run side
// by side. One thread polls all the ranks.
#include <doctest/doctest.h>

#include <list>
#include <numeric>

#include "ops/net/net_backend.hpp"
#include "ops/tiered/tiered_backend.hpp"
#include "tests/support/oracle.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

constexpr std::size_t kUsualChunk = std::size_t{4} << 20;

/// Returns the bytes that rank 0 has sent, over those of its tensor.
double check_average(std::size_t members, DType dtype, std::size_t count, std::size_t chunk) {
  INFO(members, " members, ", count, " of ", info(dtype).name);
  std::vector<int> ranks(members);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::mt19937_64 random(members);
  std::vector<Bytes> tensors(members);
  for (Bytes& tensor : tensors)
    avoid_underflow(dtype, tensor = arbitrary_elements(dtype, count, random));
  const Bytes expected = expected_reduction(dtype, {ReduceOp::kAverage, 0.5, 1, ranks}, tensors);
  const Reduction average =
      Reduction::of(dtype, ReduceOp::kAverage, 0.5, 1, static_cast<int>(members));

  const auto transports = thread_transports(ranks);
  std::list<net::NetBackend> backends;
  std::list<ByteList> lists;
  std::list<Task> tasks;
  for (std::size_t rank = 0; rank < members; ++rank) {
    const ByteList& data = lists.emplace_back(tensors[rank].data(), tensors[rank].size());
    tasks.push_back(backends.emplace_back(net::Peers(*transports[rank], ranks, 0), chunk)
                        .allreduce(average, data, data));
  }
  while (!tasks.empty()) tasks.remove_if([](Task& task) { return task.poll() && task.done(); });
  for (const Bytes& tensor : tensors) CHECK(same_elements(dtype, tensor, expected));
  return static_cast<double>(bytes_sent_by(*transports[0])) / static_cast<double>(expected.size());
}

}  // namespace

TEST_CASE("partial totals in a wider type pass through every level of a tree") {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kInt8, DType::kInt64}) {
    for (const std::size_t count : {3U, 700U}) check_average(37, dtype, count, 2048);
  }
}

TEST_CASE("among tens of hosts, a half type is sent as it is") {
  CHECK(check_average(12, DType::kBFloat16, 48'000, kUsualChunk) == doctest::Approx(2.0 * 11 / 12));
}

TEST_CASE("a host with one rank sends on every rail before it waits for any") {
  const std::vector hosts{0, 1, 1, 1, 1};
  const auto transports = thread_transports(hosts);
  tiered::TieredBackend::Tiers tiers;
  tiers.host = std::make_unique<net::NetBackend>(net::Peers(*transports[0], {0}, 0), kUsualChunk);
  for (int other = 1; other <= 4; ++other) {
    tiers.rails.push_back(
        std::make_unique<net::Rail>(net::Peers(*transports[0], {0, other}, 0), kUsualChunk));
  }
  tiered::TieredBackend backend(tiered::Hosts(hosts), 0, std::move(tiers), kUsualChunk);
  std::vector<float> values(100'000);
  const ByteList data(values.data(), std::span(values).size_bytes());
  Task task = backend.allreduce({}, data, data);
  while (task.poll()) {
  }
  CHECK(messages_sent_by(*transports[0]) == 4);
  CHECK(bytes_sent_by(*transports[0]) == data.size());
}

}  // namespace roundel::test
