#include "launcher/report.hpp"

#include <fmt/format.h>

#include "launcher/errors.hpp"
#include "launcher/installation.hpp"
#include "launcher/job/console.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

Report::Report(std::string_view page) : files_(page) {
  if (const std::string problem = files_.problem(); !problem.empty()) {
    throw BadInput(fmt::format("cannot use {} for the report: {}", cited(page), problem));
  }
}

void Report::ask_ranks_for_it(Options& options) const {
  options.variables["ROUNDEL_REPORT"] = files_.page;
  options.variables["_ROUNDEL_LAUNCHER_MAKES_PAGE"] = "1";
}

bool Report::publish() const {
  try {
    const Environment environment = current_environment();
    Words command = python_command("_report.__main__", environment);
    command.push_back(files_.page);
    const Captured answer = capture(command, environment);
    write_all(STDOUT_FILENO, answer.output);
    write_all(STDERR_FILENO, answer.errors);
    return answer.status == 0;
  } catch (const LaunchError& error) {
    say(fmt::format("cannot make the page for {}: {}", files_.data.native(), error.what()));
    return false;
  }
}

void Report::publish_after(int job_status) const {
  if (is_fresh()) {
    publish();
  } else if (job_status == 0) {
    say(fmt::format(
        "there is no report, since {} has not been written. The program must call init(), or "
        "create a torch.distributed process group that Roundel takes over (see --take-over). If it "
        "does, and rank 0 ran on a host that does not share this folder, the data is on that host: "
        "log in there and run `roundel report {}`",
        files_.data.native(), files_.page.native()));
  } else if (std::error_code absent; exists(files_.page, absent)) {
    say(fmt::format("there is no new report: {} is from an earlier run", files_.page.native()));
  }
}

std::filesystem::file_time_type Report::last_written() const {
  std::error_code absent;
  // Opening the folder makes NFS look for another host's changes.
  const std::filesystem::directory_iterator folder(files_.data.parent_path(), absent);
  return last_write_time(files_.data, absent);
}

}  // namespace roundel::launcher
