// Builds the MPI launcher's command line from a layout. A pure function.
#pragma once

#include "launcher/plan/layout.hpp"
#include "launcher/plan/mpi_launcher.hpp"

namespace roundel::launcher {

/// The arguments of command_for(). It borrows its references for the length of that call.
struct Plan {
  const MpiLauncher& mpi_launcher;
  const Options& options;
  const Allocation& allocation;
  const HostShares& shares;
  const Environment& environment;  // what the ranks are to get
  Words task;                      // what the MPI launcher starts for each rank
  std::string file_path;           // where Command::file will be, if there is one
  bool has_ssh = true;
  std::string own_host{};  // this host's name in `shares`, or empty if it has no ranks
};

/// The MPI launcher's command line, with the file and the variables that it needs. A plain value.
struct Command {
  Words arguments;
  std::string file;  // the text of a list of hosts that `arguments` refer to, or empty
  Environment set;   // variables for the MPI launcher
  Words unset;
};

/// The command leaves the ranks unbound and their output untagged, since Roundel does both itself.
Command command_for(const Plan& plan);

}  // namespace roundel::launcher
