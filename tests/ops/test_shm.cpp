#include <doctest/doctest.h>

#include <numeric>
#include <system_error>

#include "ops/shm/shm_backend.hpp"
#include "ops/shm/shm_channel.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

// It sleeps whenever it can, so a missed ring shows as a hang.
void run_sleeping(Task task, shm::Doorbell& bell) {
  while (!task.done()) {
    const std::uint32_t ticket = bell.arm();
    if (!task.poll()) bell.sleep(ticket, std::chrono::hours(1));
  }
}

}  // namespace

// Runtimes map a segment once each, which hides its bytes from ThreadSanitizer. These share one.
TEST_CASE("algorithms that follow one another never race for a slot") {
  constexpr std::size_t kMembers = 3;
  constexpr std::size_t kChunk = 192;
  const auto segment = std::make_shared<shm::Segment>(shm::Lockstep::bytes_for(kMembers, kChunk));
  std::array<shm::Doorbell, kMembers> bells;
  run_threads(kMembers, [&](std::size_t me) {
    const auto lockstep = std::make_shared<shm::Lockstep>(
        segment, me, std::vector{bells.data(), &bells[1], &bells[2]}, kChunk);
    shm::ShmBackend backend(lockstep);
    shm::ShmChannel channel(lockstep);
    for (std::size_t round = 0; round < 300; ++round) {
      std::vector<std::int32_t> values(round % 170, static_cast<std::int32_t>(me + round));
      const ByteList list(values.data(), values.size() * sizeof(std::int32_t));
      auto expected = static_cast<std::int32_t>(3 + 3 * round);
      if (round % 3 == 0) {
        run_sleeping(backend.broadcast(list, 2), bells[me]);
        expected = static_cast<std::int32_t>(2 + round);
      } else {
        run_sleeping(backend.allreduce({DType::kInt32, DType::kInt32}, list, list), bells[me]);
      }
      CHECK(values == std::vector(values.size(), expected));
      if (round % 2 == 0) continue;
      Claims claims;
      claims.add("subject", std::string(round * me, 'x'), RankSet(static_cast<int>(me)));
      run_sleeping(channel.exchange(claims), bells[me]);
      CHECK(claims.subjects["subject"].size() == kMembers);
    }
  });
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
