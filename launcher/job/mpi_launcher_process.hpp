// The running mpirun, srun or jsrun.
#pragma once

#include "launcher/job/console.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

/// The MPI launcher as a child process, with its input and output. It has a session of its own, so
/// that Ctrl-C reaches the ranks only through `roundel run`, and ssh fails where it would ask for a
/// password. It passes our standard input on to rank 0.
class MpiLauncherProcess {
 public:
  MpiLauncherProcess(Words arguments, Environment environment, bool reads_input, Console& console);
  MpiLauncherProcess(const MpiLauncherProcess&) = delete;
  MpiLauncherProcess& operator=(const MpiLauncherProcess&) = delete;
  ~MpiLauncherProcess();

  void watch(Poll& poll);
  /// Reaps the process if it has ended. Call this on SIGCHLD.
  void check();
  /// Continues the process if a signal has stopped it, and returns whether one had. No rank can
  /// start or finalise MPI without it.
  [[nodiscard]] bool resume_if_stopped() const;
  [[nodiscard]] const std::optional<Exit>& exit() const { return exit_; }

  void send(int signal) const;
  /// Drops the process's output from now on.
  void mute() { is_muted_ = true; }
  /// Relays all that the process has printed so far.
  void drain();

 private:
  void watch_output(Poll& poll);
  void pass_on_typing();

  Console* console_;
  Descriptor output_;
  Descriptor errors_;
  Descriptor typing_;  // a pipe to its standard input, open while ours is a terminal
  std::string typed_;
  pid_t id_ = 0;
  std::optional<Exit> exit_;
  bool is_muted_ = false;
};

}  // namespace roundel::launcher
