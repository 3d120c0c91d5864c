// A rank's global, local and cross ranks.
#pragma once

#include <span>

namespace roundel {

/// A rank's position in the job, as Horovod's rank(), local_rank() and cross_rank() report it. A
/// plain value.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // among the ranks of its host
  int local_size = 1;
  int cross_rank = 0;  // among the ranks that have its local rank
  int cross_size = 1;
  bool is_homogeneous = true;  // whether every host has the same number of ranks

  /// `hosts` has a host id for each rank: a number that is equal for the ranks of one host.
  static Placement of(int rank, std::span<const int> hosts);
};

/// A rank's place in one process set.
struct Member {
  std::size_t group_rank = 0;
  std::size_t group_size = 1;
};

}  // namespace roundel
