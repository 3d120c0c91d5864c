// The flags of every subcommand: their names, their help, and the values that they accept.
#pragma once

#include "launcher/input/options.hpp"
#include "launcher/input/tuning.hpp"

namespace roundel::launcher {

/// A flag of tuning_table() that was on the command line. A plain value.
struct GivenTuning {
  const Tuning* tuning;
  std::string value;
  std::string name;
};

/// A command line whose flags have each been checked alone. parse_options() goes on to read the
/// files that they name, and to check them against each other. A plain value.
struct GivenFlags {
  Options options;  // holds the flags that need no further work

  std::optional<std::string> host_list;
  std::optional<std::string> host_file;
  std::optional<std::string> config_file;
  std::optional<int> grace_seconds;
  std::vector<int> cooldown;  // empty, or the two values of --blacklist-cooldown-range
  bool wants_mpirun = false;
  bool wants_jsrun = false;
  bool wants_no_mpi = false;
  bool is_standalone = false;
  std::optional<int> ranks_per_host;
  std::vector<GivenTuning> tunings;
};

/// Parses the `arguments` that follow `roundel SUBCOMMAND`. Throws BadInput.
GivenFlags parse_flags(std::string_view subcommand, const Words& arguments);

}  // namespace roundel::launcher
