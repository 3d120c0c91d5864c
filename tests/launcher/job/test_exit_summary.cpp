// Tests of a job's exit status and last messages.
#include <csignal>

#include "launcher/job/exit_summary.hpp"
#include "launcher/job/stderr_tail.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {

using std::chrono::seconds;

TEST_CASE("the exit status is the first failure's, or the ranks' answer to a signal") {
  JobEnd job_end;
  job_end.has_started = true;
  job_end.hints = {"", "hint"};
  CHECK(summarize_exit(job_end).lines.empty());
  job_end.mpi_launcher_status = 5;
  CHECK(summarize_exit(job_end).status == 5);
  job_end.failure = Failure{0, 7, "failure", true};
  CHECK(summarize_exit(job_end).status == 7);
  CHECK(summarize_exit(job_end).lines == Words{"hint", "failure"});
  job_end.failure->is_ranks_own = false;
  CHECK(summarize_exit(job_end).status == 5);
  job_end.signal = SIGTERM;
  CHECK(summarize_exit(job_end).status == 7);
  job_end.failure.reset();
  CHECK(summarize_exit(job_end).status == 0);
  job_end.was_killing_needed = true;
  CHECK(summarize_exit(job_end).status == 143);
}

TEST_CASE("the last line of stderr is quoted only if the rank exited by itself soon after") {
  StderrTail tail(3);
  for (const int rank : {0, 1, 2}) tail.append(rank, "first\n 50%\rno such file\n", {});
  tail.note_exit(0, {2, 0}, Time(seconds(1)));
  tail.note_exit(1, {2, 0}, Time(seconds(60)));
  tail.note_exit(2, {0, SIGKILL}, Time(seconds(1)));
  CHECK(tail.describe(0) == "the last line of rank 0's standard error: no such file");
  CHECK(tail.describe(1).empty());
  CHECK(tail.describe(2).empty());
}

}  // namespace roundel::launcher
