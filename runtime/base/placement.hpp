#pragma once

#include <span>

namespace roundel {

/// Where a rank stands in the job. A plain value.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // among the ranks of its host
  int local_size = 1;
  int cross_rank = 0;  // among the ranks that have its local rank
  int cross_size = 1;
  bool is_homogeneous = true;  // whether all hosts have as many ranks

  /// `hosts` has, for each rank, a number that is equal for ranks on one host.
  static Placement of(int rank, std::span<const int> hosts);
};

}  // namespace roundel
