// The files that hold what trials have printed.
#pragma once

#include <filesystem>

#include "launcher/input/trials.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// Creates an empty log, and opens it for writing. Throws LaunchError.
Descriptor create_log(const std::string& path);

/// The last `most_mib` MiB of a file, from the start of a line. Throws LaunchError.
std::string read_end_of(const std::string& path, int most_mib = 1);

/// Runs find_metrics() on the end of a log. Throws LaunchError.
Pairs metrics_in_log(const std::string& path, const Words& names);

/// Makes room for a new log. The one at `path`, if any, becomes NAME.previous.log, and the one that
/// had that name gets the first free one of NAME.1.log, NAME.2.log and so on. Throws LaunchError.
void set_log_aside(const std::filesystem::path& path);

/// Scans a trial's output for the notice that it is resuming from another run's checkpoint or
/// commit, which would make its result misleading.
class StartNotices {
 public:
  /// Takes the next piece of the output, which may end anywhere. Returns the paths that are named
  /// on the lines which it completes.
  Words paths_in(std::string_view piece);

 private:
  std::string unread_;  // the end of the last line, while that is incomplete
};

/// The last line of a failed command's output that may name the cause.
std::string_view error_line_in(std::string_view output);

}  // namespace roundel::launcher
