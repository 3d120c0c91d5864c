// How a launch stays within the limit on open files, `ulimit -n`.
#pragma once

#include <cstddef>
#include <optional>

namespace roundel::launcher {

/// The most descriptors that each part of a launch may hold. A plain value.
struct DescriptorBudget {
  /// Every wait polls all of a process's connections, so their number is bounded whatever the
  /// limit.
  static constexpr std::size_t kMostConnections = 512;

  std::size_t connections = 0;   // to supervisors, in one process; a job with more has relays
  std::size_t clients = 0;       // that the listener has accepted, and not yet admitted
  std::size_t output_files = 0;  // that stay open between writes

  /// Divides `available` descriptors, and sets aside one for each relay. Returns nothing if they
  /// are too few.
  static std::optional<DescriptorBudget> divide(std::size_t available, std::size_t ranks);

  /// Raises the soft limit as far as the job can use and the hard limit allows, and divides what is
  /// free, less `reserved`. Throws LaunchError if that is too little.
  static DescriptorBudget claim(std::size_t ranks, bool has_output_files, std::size_t reserved);
};

}  // namespace roundel::launcher
