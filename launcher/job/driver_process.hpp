// The running mpirun, srun or jsrun.
#pragma once

#include "launcher/job/console.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

/// It has a session of its own, so that Ctrl-C reaches the ranks through us alone, and ssh fails
/// where it would ask for a password. It passes our standard input on to rank 0.
class DriverProcess {
 public:
  DriverProcess(Words arguments, Environment environment, bool reads_input, Console& console);
  DriverProcess(const DriverProcess&) = delete;
  DriverProcess& operator=(const DriverProcess&) = delete;
  ~DriverProcess();

  void watch(Poll& poll);
  /// Call this on SIGCHLD.
  void check();
  [[nodiscard]] const std::optional<Exit>& exit() const { return exit_; }

  void send(int signal) const;
  /// Drops what it prints from now on.
  void mute() { is_muted_ = true; }
  /// Passes on what it has printed by now.
  void drain();

 private:
  void watch_output(Poll& poll);
  void pass_on_typing();

  Console* console_;
  Descriptor output_;
  Descriptor errors_;
  Descriptor typing_;  // open while our standard input is a terminal
  std::string typed_;
  pid_t id_ = 0;
  std::optional<Exit> exit_;
  bool is_muted_ = false;
};

}  // namespace roundel::launcher
