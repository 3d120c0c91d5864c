// The task that the MPI launcher starts for each rank, which is the parent of the supervisor.
//
// MPI launchers end a task with SIGKILL, which would orphan the rank's own children. So there are
// two processes. The task only relays signals, and the supervisor is in a session of its own.
// Whichever outlives the other kills what is left of the rank.
#pragma once

#include <array>
#include <csignal>
#include <filesystem>

#include "common/environment.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

inline constexpr std::array<int, 6> kPassedOn{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/// The real-time signal that the task sends to the supervisor in place of `number`. The kernel
/// cannot merge it with a copy that came directly, so the supervisor can tell the two apart.
inline int relayed(int number) { return SIGRTMIN + number; }

/// The loop of the task. Returns the supervisor's exit status.
int relay_signals_to(pid_t supervisor, Signals& signals);

/// A folder for the files in /dev/shm that Open MPI makes for a rank. It leaves those of a rank
/// that dies for mpirun to delete, which a killed mpirun cannot do. The task and the supervisor
/// each have a copy of this object, and each deletes the folder once the rank has ended.
class SegmentFolder {
 public:
  /// Makes the folder and names it in this process's environment, if Open MPI's mpirun has started
  /// us and the user has named none.
  SegmentFolder();

  void remove() const;

 private:
  std::filesystem::path path_;
};

}  // namespace roundel::launcher
