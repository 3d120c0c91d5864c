// A compact set of ranks.
#pragma once

#include <string>
#include <vector>

#include "runtime/base/wire.hpp"

namespace roundel {

/// A set of ranks, stored as runs of consecutive numbers so that "all ranks" is small at any scale.
/// A plain value.
class RankSet {
 public:
  RankSet() = default;
  explicit RankSet(int rank) : runs_{{rank, rank + 1}} {}
  /// `ranks` must be sorted.
  static RankSet of(const std::vector<int>& ranks);

  /// Adding ranks one at a time is cheapest in rising order, in which no run has to move.
  void merge(const RankSet& other);
  [[nodiscard]] bool empty() const { return runs_.empty(); }
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] std::size_t run_count() const { return runs_.size(); }
  [[nodiscard]] int lowest() const { return runs_.front().begin; }
  [[nodiscard]] int highest() const { return runs_.back().end - 1; }
  [[nodiscard]] bool contains(int rank) const;
  [[nodiscard]] RankSet without(const RankSet& other) const;
  [[nodiscard]] RankSet shared_with(const RankSet& other) const { return without(without(other)); }
  [[nodiscard]] RankSet first_runs(std::size_t count) const;
  [[nodiscard]] std::vector<int> list() const;

  /// Such as "rank 3" or "ranks 0-2, 5". A long list ends as in "and 900 more".
  [[nodiscard]] std::string describe() const;

  void encode(std::string& bytes) const;
  static RankSet decode(wire::Reader& reader);

 private:
  /// The ranks from `begin` up to, but not including, `end`.
  struct Run {
    int begin;
    int end;
  };

  std::vector<Run> runs_;  // sorted, with gaps between them
};

}  // namespace roundel
