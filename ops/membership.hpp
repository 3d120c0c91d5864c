// Which of the launched processes form a job.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <optional>
#include <set>
#include <vector>

#include "roundel/types.hpp"

namespace roundel {

/// The `comm` of init(). By default the job is the whole world. A plain value.
struct Membership {
  std::vector<int> world_ranks;     // in the order of their new ranks
  std::optional<int> communicator;  // or an MPI communicator of the program's, as a Fortran handle

  [[nodiscard]] bool is_default() const { return world_ranks.empty() && !communicator; }

  /// Throws UsageError if `world_ranks` are invalid, or leave out this process, which is `own`.
  void check(int own, int world_size) const {
    if (world_ranks.empty()) return;
    const std::set<int> distinct(world_ranks.begin(), world_ranks.end());
    const std::string comm = fmt::format("comm is [{}]", fmt::join(world_ranks, ", "));
    if (*distinct.begin() < 0 || *distinct.rbegin() >= world_size) {
      throw UsageError(fmt::format("{}, but the ranks go from 0 to {}", comm, world_size - 1));
    }
    if (distinct.size() < world_ranks.size()) throw UsageError(comm + ", which repeats a rank");
    if (!distinct.contains(own)) {
      throw UsageError(
          fmt::format("{}, but this is rank {}; pass each rank a list that includes it, or call "
                      "init() only on the listed ranks",
                      comm, own));
    }
  }
};

/// The error of an init() that would wait for ever for a process that has left.
class CannotStartAgain : public CollectiveError {
 public:
  explicit CannotStartAgain(std::string_view cause)
      : CollectiveError(fmt::format(
            "init() cannot start again, because {}; after shutdown(), every rank must call it",
            cause)) {}
};

}  // namespace roundel
