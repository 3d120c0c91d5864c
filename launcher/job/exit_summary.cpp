#include "launcher/job/exit_summary.hpp"

#include <fmt/format.h>
#include <sysexits.h>

#include <csignal>

namespace roundel::launcher {
namespace {

ExitSummary summarize_after_signal(const JobEnd& job_end) {
  const int status = 128 + job_end.signal;
  if (job_end.signal == SIGPIPE) return {status, {}};
  const std::string line = "the job was ended by " + signal_name(job_end.signal);
  if (job_end.was_killing_needed)
    return {status, {line + ", and the ranks that kept running were killed with SIGKILL"}};
  if (!job_end.has_started) return {status, {line}};
  // The ranks ended by themselves within the grace period, so their status is the job's.
  return job_end.failure ? ExitSummary{job_end.failure->status, {line}} : ExitSummary();
}

ExitSummary find_cause(const JobEnd& job_end) {
  if (job_end.signal != 0) return summarize_after_signal(job_end);
  if (job_end.is_restarting) return {EX_TEMPFAIL, {}};
  if (const std::optional<Failure>& failure = job_end.failure) {
    // The MPI launcher knows the code of an MPI_Abort.
    const bool is_mpi_launchers = !failure->is_ranks_own && job_end.mpi_launcher_status != 0;
    // A long error is printed again in full: the message has only its first line, and the ranks'
    // own copies are interleaved.
    const bool has_long_error = failure->error.find('\n') != std::string::npos;
    return {is_mpi_launchers ? job_end.mpi_launcher_status : failure->status,
            {has_long_error ? failure->error : "", failure->message}};
  }
  if (!job_end.problem.empty()) return {1, {job_end.problem}};
  if (job_end.mpi_launcher_status == 0) return {};
  return {
      job_end.mpi_launcher_status,
      {fmt::format("{} ended with status {}", job_end.mpi_launcher, job_end.mpi_launcher_status)}};
}

}  // namespace

ExitSummary summarize_exit(const JobEnd& job_end) {
  ExitSummary summary = find_cause(job_end);
  if (summary.lines.empty()) return summary;
  summary.lines.insert(summary.lines.begin(), job_end.hints.begin(), job_end.hints.end());
  std::erase(summary.lines, "");
  return summary;
}

}  // namespace roundel::launcher
