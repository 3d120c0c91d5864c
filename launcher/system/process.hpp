// Starting and ending processes. No shell is involved.
#pragma once

#include <csignal>
#include <filesystem>

#include "common/environment.hpp"
#include "launcher/input/words.hpp"
#include "launcher/system/descriptor.hpp"
#include "launcher/system/process_tree.hpp"

namespace roundel::launcher {

std::filesystem::path own_path();

/// Whether this is a warning signal, by which a scheduler announces that it will soon end the job.
inline bool is_warning(int signal) { return signal == SIGUSR1 || signal == SIGUSR2; }

/// The path of an executable in `folders`, which are separated by colons. Empty if it is in none.
std::string find_program(std::string_view name, std::string_view folders);

/// The arguments of spawn(). A plain value.
struct Spawn {
  Words arguments;
  Environment environment;
  int input = STDIN_FILENO;
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
  int signal_when_orphaned = 0;
  /// Whether the child gets a session of its own, which cuts it off from the terminal. It always
  /// leads a process group.
  bool leads_session = false;
};

/// Forks and runs a program, with no signal blocked. If the child cannot run it, it says why on
/// `errors` and exits as a shell would.
pid_t spawn(const Spawn& request);
/// Runs a program in the same way, in place of this process.
[[noreturn]] void exec_program(const Words& arguments, const Environment& environment);

/// How a process ended. A plain value.
struct Exit {
  int code = 0;
  int signal = 0;

  static Exit from_wait_status(int status);
  /// The exit status as a shell gives it.
  [[nodiscard]] int status() const { return signal == 0 ? code : 128 + signal; }
};

/// A signal's name, such as "SIGKILL".
std::string signal_name(int number);

/// Reaps every child that has ended, and returns the exit of `child` if it is among them.
std::optional<Exit> reap(pid_t child);

/// Reaps `child` if it has ended, and leaves other children to the code that waits for them.
std::optional<Exit> reap_only(pid_t child);

/// Whether a signal has stopped `child` since the last call.
bool has_been_stopped(pid_t child);

/// The exit status and the output of a program. A plain value.
struct Captured {
  int status = 0;
  std::string output;
  std::string errors;
};

/// A program that runs beside an event loop, with its output captured. The destructor kills it.
class Capture {
 public:
  Capture(const Words& arguments, const Environment& environment);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  /// Adds the program's output to `poll`. Returns the latest time at which to call result().
  Time watch(Poll& poll);
  /// The result, once the program has ended. Throws LaunchError if it has run for a minute, or
  /// printed 64 MiB.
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
