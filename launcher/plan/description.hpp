#pragma once

#include "launcher/plan/command.hpp"

namespace roundel::launcher {

/// What --dry-run prints. It shows the value of no variable of the user's.
std::string describe_plan(const Driver& driver, const Options& options, const Shares& shares,
                          const Command& command, std::string_view file_path);

}  // namespace roundel::launcher
