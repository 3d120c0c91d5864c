// Tests of finding the rank that caused a job to fail.
#include <csignal>

#include "launcher/job/rank_status_table.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

RankStatusTable three_initialized_ranks() {
  RankStatusTable table({{"a", 2}, {"b", 1}});
  for (const int rank : {0, 1, 2}) table.note_milestone(rank, Milestone::kInitialized);
  return table;
}

std::string first_failure_message(const RankStatusTable& table) {
  return table.first_failure().value_or(Failure()).message;
}

}  // namespace

TEST_CASE("the rank that left first is the cause, though it is the last to exit") {
  RankStatusTable table = three_initialized_ranks();
  table.note_milestone(2, Milestone::kLeaving);
  table.note_exit(0, {{1, 0}});
  CHECK(table.is_cause_pending());
  table.note_terminating();
  table.note_exit(1, {{0, SIGTERM}});
  SUBCASE("it fails") {
    table.note_exit(2, {{7, 0}});
    CHECK(first_failure_message(table) == "rank 2 on b exited with status 7");
  }
  SUBCASE("it had finished, and we end it") {
    table.note_exit(2, {{0, SIGTERM}});
    CHECK(first_failure_message(table) == "rank 0 on a exited with status 1");
  }
  CHECK(!table.is_cause_pending());
}

TEST_CASE("a lost rank is the cause, though one that MPI has ended for it is read first") {
  RankStatusTable table = three_initialized_ranks();
  table.note_exit(0, {{0, SIGKILL}, true});
  table.note_disconnected(1);
  CHECK(first_failure_message(table).starts_with("rank 1 on a is lost"));
}

TEST_CASE("a rank whose peer failed is not the cause, though all its reports come first") {
  RankStatusTable table = three_initialized_ranks();
  for (const int rank : {0, 1}) {
    table.note_milestone(rank, Milestone::kPeerFailed);
    table.note_milestone(rank, Milestone::kLeaving);
    table.note_exit(rank, {{1, 0}});
  }
  CHECK(table.is_cause_pending());
  table.note_milestone(2, Milestone::kLeaving);
  table.note_milestone(2,
                       Milestone::kPeerFailed);  // the peers that it saw fail had only followed it
  table.note_exit(2, {{7, 0}});
  CHECK(first_failure_message(table) == "rank 2 on b exited with status 7");
}

TEST_CASE("a rank that has shut down and started again has not left") {
  RankStatusTable table = three_initialized_ranks();
  for (const Milestone milestone :
       {Milestone::kLeaving, Milestone::kInInit, Milestone::kInitialized}) {
    table.note_milestone(1, milestone);
  }
  table.note_disconnected(2);
  CHECK(!table.is_cause_pending());
  table.note_exit(1, {{1, 0}});
  CHECK(first_failure_message(table).starts_with("rank 2 on b is lost"));
}

TEST_CASE("a rank that never calls init() is a fault only if another does") {
  RankStatusTable table({{"a", 2}, {"b", 1}});
  table.note_exit(1, {});
  CHECK(!table.first_failure());
  table.note_milestone(0, Milestone::kInInit);
  CHECK(first_failure_message(table) ==
        "rank 1 on a ended without calling init(), while other ranks wait for it there. Every rank "
        "must call init()");
  CHECK(table.describe_missing_init() ==
        "init() is waiting for ranks 1-2 on a, b, where it has not been called. Every rank must "
        "call init()");
}

TEST_CASE("a silent rank is the cause, and not the rank that reported it") {
  RankStatusTable table({{"a", 1}, {"b", 2}});
  table.note_milestone(0, Milestone::kFoundSilent, "1-2");
  table.note_milestone(0, Milestone::kPeerFailedMidOperation);
  CHECK(!table.first_failure());
  SUBCASE("it raises") { table.note_milestone(0, Milestone::kFailing, "error"); }
  SUBCASE("it catches the error") { table.note_exit(0, {}); }
  CHECK(table.first_failure().value_or(Failure()).message == "ranks 1-2 on b were not responding");
  CHECK(!table.is_cause_pending());
}

}  // namespace roundel::launcher
