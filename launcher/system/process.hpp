// Starting and ending processes. No shell is involved.
#pragma once

#include <csignal>
#include <filesystem>

#include "common/environment.hpp"
#include "launcher/input/words.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

std::filesystem::path own_path();

/// A scheduler warns a program with these two signals, where the others end it.
inline bool is_warning(int signal) { return signal == SIGUSR1 || signal == SIGUSR2; }

/// In `folders`, which are separated by colons. Empty if it is in none.
std::string find_program(std::string_view name, std::string_view folders);

/// A plain value.
struct Spawn {
  Words arguments;
  Environment environment;
  int input = STDIN_FILENO;
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
  int signal_when_orphaned = 0;
  /// Either way it leads a process group. A session also cuts it off from the terminal.
  bool leads_session = false;
};

/// The child has no signal blocked. If it cannot run the program, it says why on `errors` and
/// exits as a shell would.
pid_t spawn(const Spawn& request);
/// The same, in place of this process.
[[noreturn]] void become(const Words& arguments, const Environment& environment);

/// How a process ended. A plain value.
struct Exit {
  int code = 0;
  int signal = 0;

  static Exit from_wait_status(int status);
  /// As a shell gives it.
  [[nodiscard]] int status() const { return signal == 0 ? code : 128 + signal; }
};

/// Such as "SIGKILL".
std::string signal_name(int number);

/// Collects every child that has ended, and gives the end of `child` if it is among them.
std::optional<Exit> reap(pid_t child);

/// The same, but it leaves other children to those who wait for them.
std::optional<Exit> reap_only(pid_t child);

/// Whether a signal has stopped `child` since the last call.
bool has_been_stopped(pid_t child);

/// From now on, the orphans among this process's descendants become its children.
void adopt_orphans();
/// Needs adopt_orphans(). It gives up on those that will not die within two seconds.
void kill_descendants();

struct Captured {
  int status = 0;
  std::string output;
  std::string errors;
};

/// A program that runs beside an event loop, with its output kept. It is killed with this.
class Capture {
 public:
  Capture(const Words& arguments, const Environment& environment);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  /// Returns when to ask for the result at the latest.
  Time watch(Poll& poll);
  /// Once it has ended. Throws LaunchError if it has run for a minute.
  std::optional<Captured> result();

 private:
  std::string command_;
  Descriptor output_;
  Descriptor errors_;
  pid_t id_ = 0;
  Time deadline_;
  Captured captured_;
};

/// Runs a program to its end. Throws LaunchError if that takes over a minute.
Captured capture(const Words& arguments, const Environment& environment);

}  // namespace roundel::launcher
