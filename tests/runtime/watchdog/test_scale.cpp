// The watchdog in large jobs, in a simulation. It counts messages and bytes, and says nothing of
// time on a network.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "runtime/watchdog/diagnosis.hpp"
#include "tests/runtime/watchdog/simulated_job.hpp"

namespace roundel::watchdog {
namespace {

using namespace std::chrono_literals;
using doctest::Contains;

constexpr int kMediumJob = 2'760;
#ifdef __SANITIZE_ADDRESS__
constexpr int kLargeJob = kMediumJob;  // the larger size takes no other path, only more time
#else
constexpr int kLargeJob = 27'600;
#endif

SharedRanks every(int step, int first, int end) {
  std::vector<int> ranks;
  for (int rank = first; rank < end; rank += step) ranks.push_back(rank);
  return shared(ranks);
}

Status::PendingOperation in_set(int set, Status::PendingOperation operation) {
  operation.set = set;
  return operation;
}

template <typename... Numbers>
Contains having(fmt::format_string<Numbers...> text, Numbers... numbers) {
  return Contains(fmt::format(text, std::move(numbers)...).c_str());
}

doctest::String text_of(const std::optional<Hang>& hang) { return hang ? hang->text.c_str() : ""; }

}  // namespace

TEST_CASE("a deadlock of the even and the odd ranks takes two short messages for each") {
  SimulatedJob job(kLargeJob, {{"ROUNDEL_DEADLOCK_SECONDS", "1"}});
  const std::array halves{every(2, 0, kLargeJob), every(2, 1, kLargeJob)};
  for (int rank = 0; rank < kLargeJob; ++rank) {
    job.statuses[rank] =
        waiting_for(in_set(1 + rank % 2, named(std::to_string(rank))), halves[rank % 2]);
  }
  job.statuses[0].members[0] = every(1, 0, kLargeJob);
  job.run_for(1300ms);
  CHECK(text_of(job.hangs[0]) == having("deadlock: ranks 0-{} wait for each other", kLargeJob - 1));
  CHECK(text_of(job.hangs[0]) == Contains("ranks 1, 5, 7, 9, 11, "));
  CHECK(text_of(job.hangs[0]) ==
        having(" and {} more\n  and {} more\n", kLargeJob / 2 - 33, kLargeJob - 12));
  CHECK(text_of(job.hangs[0]).size() < 4000);
  constexpr std::size_t kMostInquiries = 3;  // two of rank 0's, and one of rank 1's half
  CHECK(job.messages < kMostInquiries * 2 * kLargeJob);
  CHECK(job.bytes < 40 * job.messages);
}

TEST_CASE("a chain of receives through every rank is a deadlock only if it is closed") {
  Statuses statuses;
  for (int rank = 0; rank < kLargeJob; ++rank) {
    const int next = (rank + 1) % kLargeJob;
    statuses[rank] = receiving_from(shared({next}), "receive from rank " + std::to_string(next));
  }
  CHECK(find_deadlock(statuses, statuses, 10s).size() == kLargeJob);
  statuses[kLargeJob - 1] = {};
  CHECK(find_deadlock(statuses, statuses, 10s).empty());
  CHECK(find_lateness(statuses, 0s).ranks.list() == std::vector{kLargeJob - 1});
}

TEST_CASE("a late rank is found although every other waits for something of its own") {
  const SharedRanks odd = every(2, 1, kLargeJob);
  Statuses statuses;
  for (const int rank : odd->list()) {
    const std::string name = std::to_string(rank);
    statuses[rank] = rank % 4 == 1 ? waiting_for(named(name), odd)
                                   : receiving_from(odd, "receive from any rank with tag " + name);
  }
  statuses[777] = {};
  const Lateness late = find_lateness(statuses, 0s);
  CHECK(late.ranks.describe() == "rank 777");
  CHECK(late.listing.starts_with("Missing ranks:\n1: [allreduce '100"));
  CHECK(late.listing.ends_with(fmt::format(" ...]\nand {} more", kLargeJob / 2 - 12)));
}

TEST_CASE("few ranks ask if only the upper half is stuck, or if the asker stops") {
  SimulatedJob job(kMediumJob);
  job.make_all_wait_but(-1);
  SUBCASE("the lower half is late") { std::fill_n(job.statuses.begin(), kMediumJob / 2, Status()); }
  SUBCASE("rank 0 freezes") {
    job.run_for(5500ms);
    job.frozen = RankSet(0);
  }
  job.run_for(8s);
  CHECK(job.messages > 3 * kMediumJob);
  CHECK(job.messages < 20 * kMediumJob);
}

TEST_CASE("the news that every other rank is silent is short") {
  constexpr int kSize = 4 * kMediumJob;
  SimulatedJob job(kSize, {{"ROUNDEL_UNRESPONSIVE_SECONDS", "1"}});
  job.make_all_wait_but(-1);
  job.frozen = *every(2, 1, kSize);
  job.run_for(3200ms);
  CHECK(job.count_hangs() == kSize / 2);
  CHECK(job.hangs[0].value_or(Hang()).culprits.size() == kSize / 2);
  CHECK(text_of(job.hangs[kSize - 2]) == Contains(" 61, 63 and 5488 more are not responding"));
  CHECK(job.bytes < 5000 * kSize / 2);
}

TEST_CASE("in a stalled transfer each rank pings a few others, and so finds a cut link") {
  constexpr int kSize = 276;
  SimulatedJob job(kSize, {{"ROUNDEL_UNRESPONSIVE_SECONDS", "10"}});
  job.make_all_wait_but(-1);
  for (Status& status : job.statuses) status.is_blocked = false;
  job.is_transfer_stalled = true;
  job.cut_link = {100, 200};
  job.run_for(13s);
  const std::size_t before = job.messages;
  job.run_for(1s);
  CHECK(job.messages - before < 70 * kSize);
  job.run_for(20s);
  CHECK(job.count_hangs() == kSize);
  const std::string culprits = job.hangs[0].value_or(Hang()).culprits.describe();
  CHECK((culprits == "rank 100" || culprits == "rank 200"));
}

}  // namespace roundel::watchdog
