#include "runtime/base/rank_set.hpp"

#include <algorithm>

namespace roundel {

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
  std::vector<Run> all(runs_.size() + other.runs_.size());
  std::merge(runs_.begin(), runs_.end(), other.runs_.begin(), other.runs_.end(), all.begin(),
             [](const Run& left, const Run& right) { return left.begin < right.begin; });
  runs_.clear();
  for (const Run& run : all) {
    if (!runs_.empty() && run.begin <= runs_.back().end) {
      runs_.back().end = std::max(runs_.back().end, run.end);
    } else {
      runs_.push_back(run);
    }
  }
}

std::size_t RankSet::size() const {
  std::size_t size = 0;
  for (const Run& run : runs_) size += static_cast<std::size_t>(run.end - run.begin);
  return size;
}

bool RankSet::contains(int rank) const {
  return std::any_of(runs_.begin(), runs_.end(),
                     [rank](const Run& run) { return run.begin <= rank && rank < run.end; });
}

RankSet RankSet::without(const RankSet& other) const {
  RankSet rest;
  for (Run run : runs_) {
    for (const Run& gap : other.runs_) {
      if (gap.end <= run.begin || gap.begin >= run.end) continue;
      if (gap.begin > run.begin) rest.runs_.push_back({run.begin, gap.begin});
      run.begin = gap.end;
    }
    if (run.begin < run.end) rest.runs_.push_back(run);
  }
  return rest;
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
  for (const Run& run : runs_) {
    if (&run != runs_.data()) text += ", ";
    text += std::to_string(run.begin);
    if (run.end - run.begin > 1) text += "-" + std::to_string(run.end - 1);
  }
  return text;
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
