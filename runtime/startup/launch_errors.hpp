// The errors of init() for launches in which the ranks cannot reach each other through MPI.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/launch_info.hpp"

namespace roundel {

/// The error for a launch that gives no MPI world where one is needed. `command` is the program's.
std::string explain_missing_mpi(const LaunchInfo& launch, std::span<const std::string> command);
/// The error for when a launcher started `launch.size` tasks, but each has an MPI world of size 1.
/// `library` and `origin` are the name() and the origin() of the MpiLibrary.
std::string explain_lone_tasks(const LaunchInfo& launch, std::string_view library,
                               std::string_view origin);
/// The error for an MPI library that is not of the launcher's family.
std::string explain_mixed_families(const LaunchInfo& launch, std::string_view library,
                                   std::string_view origin);

}  // namespace roundel
