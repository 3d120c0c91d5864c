// Tests shared-memory segments, and the algorithms that run on a Lockstep.
#include <doctest/doctest.h>

#include <numeric>
#include <random>
#include <system_error>

#include "ops/shm/shm_backend.hpp"
#include "ops/shm/shm_channel.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

// Runs a task, sleeping whenever it can, so that a lost wake-up shows as a hang.
void run_sleeping(Task task, shm::Doorbell& bell) {
  while (!task.done()) {
    const std::uint32_t token = bell.arm();
    if (!task.poll()) bell.sleep(token, std::chrono::hours(1));
  }
}

using Values = std::vector<std::int32_t>;

ByteList list_of(Values& values) { return {values.data(), values.size() * sizeof(std::int32_t)}; }

/// Runs and checks a pseudo-random collective, in which each rank sends copies of (its group rank +
/// `iteration`).
void run_an_algorithm(shm::ShmBackend& backend, shm::Doorbell& bell, std::size_t me,
                      std::size_t group_size, std::size_t iteration) {
  const std::size_t count = iteration % 59;
  const Reduction sum{DType::kInt32, DType::kInt32};
  const auto value_of = [iteration](std::size_t group_rank) {
    return static_cast<int>(group_rank + iteration);
  };
  const auto total = static_cast<int>(group_size * iteration + group_size * (group_size - 1) / 2);
  Values sent(group_size * count, value_of(me));
  Values received(sent.size());
  Values gathered;
  for (std::size_t group_rank = 0; group_rank < group_size; ++group_rank) {
    gathered.insert(gathered.end(), count, value_of(group_rank));
  }
  const ByteList whole = list_of(sent);
  const std::vector<ByteList> outgoing = whole.split(group_size, sizeof(std::int32_t));
  const std::vector<ByteList> incoming = list_of(received).split(group_size, sizeof(std::int32_t));
  switch (std::minstd_rand(iteration * iteration)() / 7 % 5) {
    case 0:
      run_sleeping(backend.broadcast(whole, 1), bell);
      CHECK(sent == Values(sent.size(), value_of(1)));
      break;
    case 1:
      run_sleeping(backend.allreduce(sum, whole, whole), bell);
      CHECK(sent == Values(sent.size(), total));
      break;
    case 2:
      run_sleeping(backend.reducescatter(sum, outgoing, incoming[0]), bell);
      received.resize(count);
      CHECK(received == Values(count, total));
      break;
    case 3:
      run_sleeping(backend.allgather(outgoing[0], incoming), bell);
      CHECK(received == gathered);
      break;
    default:
      run_sleeping(backend.alltoall(outgoing, incoming), bell);
      CHECK(received == gathered);
      break;
  }
}

}  // namespace

// Each Runtime has its own mapping of a segment, which hides races from ThreadSanitizer. The
// threads here share one mapping.
TEST_CASE("algorithms that follow one another never race for a buffer") {
  for (const std::size_t group_size : {2U, 3U, 4U}) {
    const std::size_t chunk = group_size * kCacheLine;
    const auto segment =
        std::make_shared<shm::Segment>(shm::Lockstep::bytes_for(group_size, chunk));
    std::vector<shm::Doorbell> bells(group_size);
    std::vector<shm::Doorbell*> addresses(group_size);
    std::iota(addresses.begin(), addresses.end(), bells.data());
    run_threads(group_size, [&](std::size_t me) {
      const auto lockstep = std::make_shared<shm::Lockstep>(segment, me, addresses, chunk);
      shm::ShmBackend backend(lockstep);
      shm::ShmChannel channel(lockstep);
      for (std::size_t iteration = 0; iteration < 600; ++iteration) {
        run_an_algorithm(backend, bells[me], me, group_size, iteration);
        if (iteration % 3 != 0) continue;
        Claims claims;
        claims.add("subject", std::string(iteration % 200 * me + me, 'x'),
                   RankSet(static_cast<int>(me)));
        run_sleeping(channel.exchange(claims), bells[me]);
        CHECK(claims.by_key["subject"].size() == group_size);
      }
    });
  }
}

TEST_CASE("a segment opens by its address, and by no other") {
  const shm::Segment created(4096);
  created.data()[5] = std::byte{42};
  CHECK(shm::Segment(created.address(), 4096).data()[5] == std::byte{42});

  shm::Segment::Address stale = created.address();
  ++stale.token;
  CHECK_THROWS_WITH_AS(shm::Segment(stale, 4096), doctest::Contains("another process"),
                       std::system_error);
}

}  // namespace roundel::test
