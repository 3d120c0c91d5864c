// The command line of `roundel`, parsed.
#pragma once

#include <cstdint>

#include "common/environment.hpp"
#include "launcher/input/hosts.hpp"
#include "launcher/input/trials.hpp"

namespace roundel::launcher {

/// When a job is started again, and on how many ranks. A plain value.
struct Recovery {
  /// The limits on how long a failed host is left out.
  struct Cooldown {
    int least_seconds;
    int most_seconds;
  };

  std::optional<int> max_restarts;  // counts restarts after failures
  std::optional<int> reset_limit;   // counts restarts after failures and after changes of hosts
  std::optional<int> min_ranks;
  std::optional<int> max_ranks;
  std::optional<int> timeout_seconds;  // of a wait for hosts
  std::optional<Cooldown> cooldown;    // without one, a host is left out for good
  std::string state_folder;
};

/// The flags of `roundel scale` and `roundel sweep`. A plain value.
struct Experiments {
  /// What a sweep does with trials that ran before their script changed.
  enum class IfChanged : std::uint8_t { kStop, kKeep, kRerun };

  Grid grid;

  std::vector<int> rank_counts;
  int steps = 20;
  int timeout_seconds = 600;

  std::optional<std::string> trial_file;
  int ranks_per_trial = 1;
  std::optional<int> trials_per_gpu;
  double stagger_seconds = 0;
  std::string folder;
  Words metrics;
  bool retries_failed = false;
  IfChanged if_changed = IfChanged::kStop;
};

/// Everything that the flags, the host file and the config file ask for. flags.cpp describes each
/// flag. A plain value.
struct Options {
  /// The MPI launcher that the user asks for, with --mpi, --jsrun or --no-mpi.
  enum class LauncherChoice : std::uint8_t { kAny, kMpirun, kJsrun, kNoMpi };

  Words command;
  bool is_module = false;      // the command is a Python module, and its arguments
  bool has_no_python = false;  // the command is to run as it is, even if it is a .py file
  /// The help or the version, if that is all that was asked for.
  std::string reply;
  bool check_build = false;
  bool json = false;
  bool dry_run = false;
  bool verbose = false;

  std::optional<int> ranks;
  Hosts hosts;
  std::optional<int> host_count;  // how many of those, or of the allocation's, to use
  std::string discovery_script;
  std::optional<int> slots_per_host;
  std::vector<int> gpus;  // indices into the GPUs that are visible on each host

  LauncherChoice launcher_choice = LauncherChoice::kAny;
  Words ssh_arguments;
  Words interfaces;
  bool tcp = false;
  int control_port = 0;  // 0 for any free port
  Words mpi_arguments;
  std::optional<Words> binding_arguments;

  std::string output_folder;
  std::string report;
  bool timestamps = false;
  bool tags_output = true;
  int grace_seconds = 0;

  Experiments experiments;
  Recovery recovery;
  bool is_restart = false;

  [[nodiscard]] bool is_elastic() const {
    return !discovery_script.empty() || recovery.min_ranks || recovery.max_ranks;
  }
  [[nodiscard]] bool may_restart() const { return is_elastic() || recovery.max_restarts > 0; }

  Environment variables;  // for every rank
  Words notes;            // on flags that have no effect
};

}  // namespace roundel::launcher
