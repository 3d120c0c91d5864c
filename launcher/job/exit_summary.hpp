// Works out the launcher's exit status and last messages from how a job ended. A pure function.
#pragma once

#include "launcher/job/rank_status_table.hpp"

namespace roundel::launcher {

/// What is known about a job once it has ended. A plain value.
struct JobEnd {
  bool has_started = false;
  int signal = 0;  // by which the user or the scheduler ended it; SIGPIPE if stdout was closed
  bool was_killing_needed = false;
  bool is_restarting = false;  // the ranks have exited to restart on other hosts
  std::optional<Failure> failure;
  std::string problem;  // a failure of the launch itself, and of no rank
  Words hints;          // printed only if the job has failed
  std::string mpi_launcher;
  int mpi_launcher_status = 0;
};

/// The exit status of `roundel run`, and the lines that it prints last. A plain value.
struct ExitSummary {
  int status = 0;
  Words lines;
};

ExitSummary summarize_exit(const JobEnd& job_end);

}  // namespace roundel::launcher
