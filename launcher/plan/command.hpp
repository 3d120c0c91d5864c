// From a layout to the driver's command line. A pure function.
#pragma once

#include "launcher/plan/driver.hpp"
#include "launcher/plan/layout.hpp"

namespace roundel::launcher {

/// All that a command depends on. It borrows, for the length of a call.
struct Plan {
  const Driver& driver;
  const Options& options;
  const Allocation& allocation;
  const Shares& shares;
  const Environment& environment;  // what the ranks are to get
  Words task;                      // what the driver starts for each rank
  std::string file_path;           // where Command::file will be, if there is one
  bool has_ssh = true;
  std::string own_host{};  // its name among `shares`, or empty if it has no share
};

/// A plain value.
struct Command {
  Words arguments;
  std::string file;  // the text of a list of hosts that `arguments` refer to, or empty
  Environment set;   // for the driver
  Words unset;
};

/// The ranks are left unbound and their output untagged, since their supervisors see to both.
Command command_for(const Plan& plan);

}  // namespace roundel::launcher
