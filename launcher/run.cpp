#include "launcher/run.hpp"

#include <sys/prctl.h>

#include <csignal>
#include <fstream>

#include "common/milestone.hpp"
#include "common/text.hpp"
#include "launcher/recovery/restarts.hpp"
#include "launcher/report.hpp"

namespace roundel::launcher {
namespace {

/// roundel.run() names a file in this variable. It gets the rank that failed first, and the message
/// about it.
constexpr const char* kFailureFileVariable = "_ROUNDEL_VERDICT";

std::optional<Report> report_for(const Options& options) {
  const Environment environment = current_environment();
  std::string_view page = options.report;
  for (const char* name : {"ROUNDEL_REPORT", "HOROVOD_REPORT"}) {
    if (trimmed(page).empty()) page = value_of(environment, name);
  }
  return trimmed(page).empty() ? std::nullopt : std::optional(Report(page));
}

}  // namespace

// A shell script stops on Ctrl-C only if the command died of SIGINT, and not if it exited with 130.
int exit_status_after(int signal, int status) {
  if (signal == SIGINT && status == 128 + SIGINT) {
    std::signal(SIGINT, SIG_DFL);
    raise(SIGINT);
    Signals::unblock_all();
  }
  return status;
}

int run(Options options) {
  const std::string failure_file(value_of(current_environment(), kFailureFileVariable));
  // The caller may be a notebook's kernel, and the job must end if that is killed.
  if (!failure_file.empty()) prctl(PR_SET_PDEATHSIG, SIGTERM);
  const std::optional<Report> report = report_for(options);
  if (report) report->ask_ranks_for_it(options);
  const Outcome outcome = run_with_restarts(std::move(options));
  // If this job is a sweep's trial, its status of 0 must not be taken to mean that it has finished.
  if (outcome.has_had_signal) SupervisorClient(current_environment()).report(Milestone::kPreempted);
  if (report && outcome.has_started) report->publish_after(outcome.status);
  if (!failure_file.empty() && outcome.failure) {
    std::ofstream(failure_file) << outcome.failure->rank << ' ' << outcome.failure->message;
  }
  return exit_status_after(outcome.stopped_by, outcome.status);
}

}  // namespace roundel::launcher
