#include "launcher/job/roster.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <csignal>

#include "common/text.hpp"

namespace roundel::launcher {
namespace {

std::string describe_exit(const RankExit& report) {
  const Exit& exit = report.exit;
  std::string text = exit.signal == 0 ? fmt::format("exited with status {}", exit.code)
                                      : "was ended by " + signal_name(exit.signal);
  if (report.was_interrupted) return text + ", after the scheduler or MPI had told it to end";
  if (exit.signal == SIGKILL) text += ", as happens when a host or a job runs out of memory";
  return text;
}

}  // namespace

Roster::Roster(const Shares& shares) {
  for (const Share& share : shares) entries_.insert(entries_.end(), share.ranks, {share.host});
}

void Roster::arrive(int rank, std::string host) {
  entries_[rank].host = std::move(host);
  entries_[rank].has_arrived = true;
}

void Roster::reach(int rank, Milestone milestone, std::string_view text) {
  Entry& entry = entries_[rank];
  switch (milestone) {
    case Milestone::kPeerFailedMidOperation: entry.was_cut_short = true; [[fallthrough]];
    case Milestone::kPeerFailed:
      entry.was_let_down = entry.was_let_down || entry.departure == kHasNotLeft;
      return;
    case Milestone::kFailing:
      entry.error = text;
      depart(entry);
      return blame(rank);
    case Milestone::kFoundSilent:
    case Milestone::kFoundLate: return accuse(text, milestone == Milestone::kFoundSilent);
    case Milestone::kPreempted: is_preempted_ = true; return;
    case Milestone::kRestarting: is_restarting_ = true; return;
    default: break;
  }
  in_init_ +=
      (milestone == Milestone::kInInit ? 1 : 0) - (entry.milestone == Milestone::kInInit ? 1 : 0);
  entry.milestone = milestone;
  if (milestone == Milestone::kLeaving) return depart(entry);
  entry.departure = kHasNotLeft;
  if (milestone == Milestone::kInInit) entry.was_let_down = entry.was_cut_short = false;
}

void Roster::exit(int rank, const RankExit& report) {
  Entry& entry = entries_[rank];
  entry.report = report;
  depart(entry);
  const int status = report.exit.status();
  if (status == 0 && !entry.milestone && !deserter_ && !is_dismissed_) deserter_ = rank;
  const bool has_obeyed = is_dismissed_ && (status == 128 + SIGTERM || status == 128 + SIGKILL);
  if (status != 0 && !has_obeyed) blame(rank);
}

void Roster::lose(int rank) {
  Entry& entry = entries_[rank];
  entry.is_gone = true;
  if (entry.report) return;
  depart(entry);
  if (!is_dismissed_) blame(rank);
}

void Roster::depart(Entry& entry) {
  if (entry.departure == kHasNotLeft) entry.departure = ++departures_;
}

void Roster::blame(int rank) {
  if (!culprit_ || entries_[rank].precedes(entries_[*culprit_])) culprit_ = rank;
}

void Roster::accuse(std::string_view ranks, bool is_of_silence) {
  const auto accused = parse_ranges(ranks, static_cast<int>(entries_.size()) - 1);
  if (accused && !accusation_ && !culprit_) accusation_ = {*accused, is_of_silence};
}

bool Roster::is_accused(const Entry& entry) const {
  return accusation_ && std::ranges::binary_search(accusation_->ranks, &entry - entries_.data());
}

std::string Roster::named(int rank, std::string_view what) const {
  return fmt::format("rank {} on {} {}", rank, entries_[rank].host, what);
}

std::optional<Failure> Roster::first_failure() const {
  if (deserter_ && has_rank_in_init()) {
    return Failure{*deserter_, 1,
                   named(*deserter_, "ended without calling init(), where others wait for it")};
  }
  return accusation_ ? failure_of_accused() : failure_of_culprit();
}

std::optional<Failure> Roster::failure_of_culprit() const {
  if (!culprit_) return {};
  const Entry& entry = entries_[*culprit_];
  if (!entry.error.empty()) {
    // It may not have exited yet, or have been killed on its way.
    const Exit exit = entry.report.value_or(RankExit()).exit;
    const int status = exit.code != 0 || exit.signal == SIGINT ? exit.status() : 1;
    const std::string what = fmt::format("exited with status {}: {}", status,
                                         entry.error.substr(0, entry.error.find('\n')));
    return Failure{*culprit_, status, named(*culprit_, what), true, entry.error, true};
  }
  if (!entry.report) {
    return Failure{*culprit_, 1,
                   named(*culprit_, "is lost: its supervisor was killed, or its host is down"),
                   false};
  }
  return Failure{*culprit_,
                 entry.report->exit.status(),
                 named(*culprit_, describe_exit(*entry.report)),
                 !entry.report->was_interrupted,
                 {},
                 entry.report->exit.signal == 0};
}

std::optional<Failure> Roster::failure_of_accused() const {
  const auto& [ranks, is_of_silence] = *accusation_;
  // The others may catch their errors and save, but a silent rank will never end by itself.
  const bool is_last = is_of_silence && std::ranges::all_of(entries_, [&](const Entry& entry) {
                         return entry.report || is_accused(entry);
                       });
  const std::optional<Failure> witness = failure_of_culprit();
  if (!witness && !is_last) return {};
  return Failure{.rank = ranks.front(),
                 .status = witness ? witness->status : 1,
                 .message = fmt::format(
                     "{} {} {}", list([this](const Entry& entry) { return is_accused(entry); }),
                     ranks.size() == 1 ? "was" : "were",
                     is_of_silence ? "not responding" : "later than the stall limit"),
                 .was_silent = is_of_silence};
}

bool Roster::is_blame_open() const {
  return culprit_ && std::any_of(entries_.begin(), entries_.end(), [this](const Entry& entry) {
           if (entry.has_spoken()) return false;
           // The ranks hear of an accusation at slightly different times.
           if (accusation_) return !is_accused(entry);
           return entry.was_cut_short || entry.precedes(entries_[*culprit_]);
         });
}

bool Roster::have_all_exited() const {
  return std::ranges::all_of(entries_, [](const Entry& entry) { return entry.report.has_value(); });
}

std::vector<int> Roster::lost_ranks() const {
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < entries_.size(); ++rank) {
    if (!entries_[rank].report) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

std::string Roster::absentees() const {
  return list([](const Entry& entry) { return !entry.has_arrived; });
}

std::string Roster::latecomers() const {
  const std::string late = list([](const Entry& entry) { return !entry.milestone; });
  if (!has_rank_in_init() || late.empty()) return {};
  return fmt::format("init() is waiting for {}, where it has not been called", late);
}

std::string Roster::quitters() const {
  const std::string ranks = list([](const Entry& entry) {
    return entry.milestone == Milestone::kInitialized && entry.report &&
           entry.report->exit.status() == 0;
  });
  return ranks.empty() ? "" : ranks + " exited without leaving the job, as os._exit(0) does";
}

std::string Roster::unheard() const {
  return fmt::format("there was no answer for {}, which may still be running",
                     list([](const Entry& entry) { return !entry.is_gone; }));
}

std::string Roster::list(const std::function<bool(const Entry&)>& includes) const {
  constexpr std::size_t kMostHostsNamed = 4;
  std::vector<int> ranks;
  Words hosts;
  for (std::size_t rank = 0; rank < entries_.size(); ++rank) {
    if (!includes(entries_[rank])) continue;
    ranks.push_back(static_cast<int>(rank));
    if (hosts.empty() || hosts.back() != entries_[rank].host) hosts.push_back(entries_[rank].host);
  }
  if (ranks.empty()) return {};
  if (hosts.size() > kMostHostsNamed) {
    hosts[kMostHostsNamed - 1] = fmt::format("and {} more", hosts.size() - kMostHostsNamed + 1);
    hosts.resize(kMostHostsNamed);
  }
  return fmt::format("rank{} {} on {}", ranks.size() == 1 ? "" : "s", ranges_text(ranks),
                     fmt::join(hosts, ", "));
}

}  // namespace roundel::launcher
