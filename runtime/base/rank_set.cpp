#include "runtime/base/rank_set.hpp"

#include <algorithm>

namespace roundel {
namespace {

constexpr std::size_t kMostRunsDescribed = 32;

/// The first of the runs from `first` to `last` that has `rank` or a higher one.
template <typename Iterator>
Iterator run_reaching(Iterator first, Iterator last, int rank) {
  return std::partition_point(first, last, [rank](const auto& run) { return run.end <= rank; });
}

}  // namespace

RankSet RankSet::of(const std::vector<int>& ranks) {
  RankSet set;
  for (const int rank : ranks) {
    if (set.empty() || set.runs_.back().end != rank) set.runs_.push_back({rank, rank});
    ++set.runs_.back().end;
  }
  return set;
}

void RankSet::merge(const RankSet& other) {
  if (other.empty()) return;
  // Only the runs that touch the span of `other` can change.
  const auto first = run_reaching(runs_.begin(), runs_.end(), other.lowest() - 1);
  const auto last = std::partition_point(
      first, runs_.end(), [&](const Run& run) { return run.begin <= other.highest() + 1; });
  std::vector<Run> all(static_cast<std::size_t>(last - first) + other.runs_.size());
  std::merge(first, last, other.runs_.begin(), other.runs_.end(), all.begin(),
             [](const Run& left, const Run& right) { return left.begin < right.begin; });
  auto joined = all.begin();
  for (const Run& run : all) {
    if (run.begin <= joined->end) {
      joined->end = std::max(joined->end, run.end);
    } else {
      *++joined = run;
    }
  }
  runs_.insert(runs_.erase(first, last), all.begin(), joined + 1);
}

std::size_t RankSet::size() const {
  std::size_t size = 0;
  for (const Run& run : runs_) size += static_cast<std::size_t>(run.end - run.begin);
  return size;
}

bool RankSet::contains(int rank) const {
  const auto run = run_reaching(runs_.begin(), runs_.end(), rank);
  return run != runs_.end() && run->begin <= rank;
}

RankSet RankSet::without(const RankSet& other) const {
  RankSet rest;
  for (Run run : runs_) {
    for (auto gap = run_reaching(other.runs_.begin(), other.runs_.end(), run.begin);
         gap != other.runs_.end() && gap->begin < run.end; ++gap) {
      if (gap->begin > run.begin) rest.runs_.push_back({run.begin, gap->begin});
      run.begin = gap->end;
    }
    if (run.begin < run.end) rest.runs_.push_back(run);
  }
  return rest;
}

RankSet RankSet::first_runs(std::size_t count) const {
  RankSet first;
  std::copy_n(runs_.begin(), std::min(count, runs_.size()), std::back_inserter(first.runs_));
  return first;
}

std::vector<int> RankSet::list() const {
  std::vector<int> ranks;
  for (const Run& run : runs_) {
    for (int rank = run.begin; rank < run.end; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

std::string RankSet::describe() const {
  std::string text = size() == 1 ? "rank " : "ranks ";
  const RankSet shown = first_runs(kMostRunsDescribed);
  for (const Run& run : shown.runs_) {
    if (&run != shown.runs_.data()) text += ", ";
    text += std::to_string(run.begin);
    if (run.end - run.begin > 1) text += "-" + std::to_string(run.end - 1);
  }
  const std::size_t more = size() - shown.size();
  return more == 0 ? text : text + " and " + std::to_string(more) + " more";
}

void RankSet::encode(std::string& bytes) const {
  wire::put_number(bytes, runs_.size());
  for (const Run& run : runs_) {
    wire::put_number(bytes, static_cast<std::uint64_t>(run.begin));
    wire::put_number(bytes, static_cast<std::uint64_t>(run.end));
  }
}

RankSet RankSet::decode(wire::Reader& reader) {
  RankSet result;
  result.runs_.resize(reader.number());
  for (Run& run : result.runs_) run = {reader.number<int>(), reader.number<int>()};
  return result;
}

}  // namespace roundel
