#include "launcher/rank/task.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>

#include "common/launch_info.hpp"
#include "launcher/job/console.hpp"
#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

int relay_signals_to(pid_t supervisor, Signals& signals) {
  std::optional<Exit> exit;
  while (!exit) {
    Poll poll;
    poll.on(signals.descriptor(), [&] {
      const int number = signals.take().value_or(SIGCHLD);
      if (std::ranges::count(kPassedOn, number) > 0) kill(supervisor, relayed(number));
      // A stopped supervisor would hold up the rank's output and exit status for ever.
      if (has_been_stopped(supervisor) && kill(supervisor, SIGCONT) == 0) {
        say(fmt::format("a signal had stopped the supervisor of rank {}, so it has been continued",
                        LaunchInfo::of(current_environment()).rank));
      }
      exit = reap(supervisor);
    });
    poll.wait_until(kNever);
  }
  kill_descendants();
  return exit->status();
}

SegmentFolder::SegmentFolder() {
  // The names in Open MPI 4 and 5.
  constexpr std::array kVariables{"OMPI_MCA_btl_vader_backing_directory",
                                  "OMPI_MCA_btl_sm_backing_directory"};
  const Environment environment = current_environment();
  const auto is_set = [&](const char* name) { return environment.contains(name); };
  if (LaunchInfo::of(environment).launcher_kind != LauncherKind::kOpenMpi ||
      std::ranges::any_of(kVariables, is_set)) {
    return;
  }
  const std::string path = "/dev/shm/roundel-" + random_token().substr(0, 16);
  if (mkdir(path.c_str(), S_IRWXU) != 0) return;
  path_ = path;
  for (const char* name : kVariables)
    setenv(name, path.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
}

void SegmentFolder::remove() const {
  std::error_code gone;
  if (!path_.empty()) remove_all(path_, gone);
}

}  // namespace roundel::launcher
