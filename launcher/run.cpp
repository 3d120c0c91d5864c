#include "launcher/run.hpp"

#include <sys/prctl.h>

#include <csignal>
#include <fstream>

#include "launcher/recovery/restarts.hpp"

namespace roundel::launcher {
namespace {

/// roundel.run() names a file here, for the rank that is to blame and what became of it.
constexpr const char* kVerdictVariable = "_ROUNDEL_VERDICT";

/// A shell leaves its loop only if the command has died of Ctrl-C, and not if it has exited.
void die_of_interrupt() {
  std::signal(SIGINT, SIG_DFL);
  raise(SIGINT);
  Signals::unblock_all();
}

}  // namespace

int run(Options options) {
  const std::string verdict(value_of(current_environment(), kVerdictVariable));
  // A notebook's kernel may be killed while it waits.
  if (!verdict.empty()) prctl(PR_SET_PDEATHSIG, SIGTERM);
  const Outcome outcome = run_with_restarts(std::move(options));
  if (!verdict.empty() && outcome.failure) {
    std::ofstream(verdict) << outcome.failure->rank << ' ' << outcome.failure->message;
  }
  if (outcome.stopped_by == SIGINT && outcome.status == 128 + SIGINT) die_of_interrupt();
  return outcome.status;
}

}  // namespace roundel::launcher
