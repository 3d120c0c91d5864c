// What the user has asked `roundel run` for.
#pragma once

#include <cstdint>

#include "launcher/input/hosts.hpp"
#include "runtime/host/environment.hpp"

namespace roundel::launcher {

/// A plain value.
struct Options {
  enum class Wish : std::uint8_t { kAny, kMpirun, kJsrun };

  Words command;
  /// The help or the version, if that is all that was asked for.
  std::string reply;
  bool check_build = false;
  bool json = false;
  bool dry_run = false;
  bool verbose = false;

  std::optional<int> ranks;
  Hosts hosts;
  std::string discovery_script;
  std::optional<int> slots_per_host;
  std::vector<int> gpus;  // places among those visible on each host

  Wish wish = Wish::kAny;
  Words ssh_arguments;
  Words interfaces;
  bool tcp = false;
  int control_port = 0;  // any
  Words mpi_arguments;
  std::optional<Words> binding_arguments;

  std::string output_folder;
  bool timestamps = false;
  bool tags_output = true;
  int grace_seconds = 10;

  Environment variables;  // for every rank
  Words notes;            // on flags that have no effect
};

/// `arguments` follow `roundel NAME`. Reads the files that they name. Throws BadInput.
Options parse_options(std::string_view name, const Words& arguments);

}  // namespace roundel::launcher
