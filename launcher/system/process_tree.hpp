// What /proc says of other processes, and how to end those below this one.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace roundel::launcher {

/// A process or a thread, as it was when it was read. A plain value.
struct ProcessInfo {
  pid_t id = 0;
  pid_t parent = 0;
  char state = 0;  // as ps shows it
  std::string name;

  /// Returns nothing for a process that has gone.
  static std::optional<ProcessInfo> read(pid_t id);
  /// Such as "rsync (pid 312)".
  [[nodiscard]] std::string describe() const;
};

/// The ids that name the entries of a folder of /proc.
std::vector<int> numbers_in(const std::string& folder);

/// Whether this process has a child, counting one that has ended and is yet to be reaped.
bool has_children();
/// The descendants of this process that have not ended, with parents before their children.
std::vector<ProcessInfo> list_descendants();

/// From now on, the orphans among this process's descendants become its children.
void become_subreaper();
/// Kills every descendant, and gives up on those that do not die within two seconds. Returns those
/// that it found alive. It needs become_subreaper().
std::vector<ProcessInfo> kill_descendants();

}  // namespace roundel::launcher
