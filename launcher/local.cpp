#include "launcher/local.hpp"

#include <fcntl.h>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

int launch_locally(const Words& arguments) {
  const int size = arguments.size() < 2 ? 0 : whole_number(arguments[0]).value_or(0);
  if (size == 0) throw BadInput("this subcommand is internal; use `roundel run`");
  // Only SIGTERM is forwarded. The others are blocked and ignored, since a scheduler sends them to
  // every process of the job, the ranks included.
  Signals signals({SIGCHLD, SIGTERM, SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2});
  const Descriptor nothing(checked(open("/dev/null", O_RDONLY | O_CLOEXEC), "open"));
  Spawn task{.arguments = {arguments.begin() + 1, arguments.end()},
             .environment = current_environment(),
             .signal_when_orphaned = SIGKILL};
  task.environment["WORLD_SIZE"] = task.environment["LOCAL_WORLD_SIZE"] = arguments[0];
  std::vector<pid_t> tasks;
  for (int rank = 0; rank < size; ++rank, task.input = nothing.get()) {
    task.environment["RANK"] = task.environment["LOCAL_RANK"] = std::to_string(rank);
    tasks.push_back(spawn(task));
  }

  int status = 0;
  while (!tasks.empty()) {
    Poll poll;
    poll.on(signals.descriptor(), [&] {
      bool must_end = signals.take() == SIGTERM;
      std::erase_if(tasks, [&](pid_t one) {
        const std::optional<Exit> exit = reap_only(one);
        if (exit && status == 0 && exit->status() != 0) {
          status = exit->status();
          must_end = true;
        }
        return exit.has_value();
      });
      for (const pid_t one : tasks) {
        if (must_end) kill(one, SIGTERM);
      }
    });
    poll.wait_until(kNever);
  }
  return status;
}

}  // namespace roundel::launcher
