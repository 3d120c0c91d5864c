// What the ranks get from the user's environment. Pure functions.
#pragma once

#include "launcher/job/protocol.hpp"
#include "launcher/plan/driver.hpp"

namespace roundel::launcher {

/// The user's variables and those of the flags, without any that would make a rank take itself for
/// another. Throws BadInput if this process is itself a rank.
Environment job_environment(Environment own, const Options& options);

/// Which of the launcher's own streams are terminals. A plain value.
struct Terminals {
  bool output = false;
  bool errors = false;
};

Start start_for(const Options& options, const Driver& driver, const Environment& job,
                Terminals terminals);

}  // namespace roundel::launcher
