#include "launcher/job/rank_status_table.hpp"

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

RankStatusTable::RankStatusTable(const HostShares& shares) {
  for (const HostShare& share : shares) entries_.insert(entries_.end(), share.ranks, {share.host});
}

void RankStatusTable::note_connected(int rank, std::string host) {
  entries_[rank].host = std::move(host);
  entries_[rank].has_connected = true;
}

void RankStatusTable::note_milestone(int rank, Milestone milestone, std::string_view text) {
  RankStatus& entry = entries_[rank];
  switch (milestone) {
    case Milestone::kPeerFailedMidOperation: entry.had_pending_operations = true; [[fallthrough]];
    case Milestone::kPeerFailed:
      entry.saw_peer_fail = entry.saw_peer_fail || entry.leave_order == kHasNotLeft;
      return;
    case Milestone::kFailing:
      entry.error = text;
      note_leaving(entry);
      return note_failure(rank);
    case Milestone::kFoundSilent:
    case Milestone::kFoundLate:
      return note_watchdog_report(text, milestone == Milestone::kFoundSilent);
    case Milestone::kPreempted: is_preempted_ = true; return;
    case Milestone::kRestarting: is_restarting_ = true; return;
    default: break;
  }
  in_init_ +=
      (milestone == Milestone::kInInit ? 1 : 0) - (entry.milestone == Milestone::kInInit ? 1 : 0);
  entry.milestone = milestone;
  if (milestone == Milestone::kLeaving) return note_leaving(entry);
  entry.leave_order = kHasNotLeft;
  if (milestone == Milestone::kInInit) entry.saw_peer_fail = entry.had_pending_operations = false;
}

void RankStatusTable::note_exit(int rank, const RankExit& report) {
  RankStatus& entry = entries_[rank];
  if (!entry.report) ++exit_count_;
  entry.report = report;
  note_leaving(entry);
  const int status = report.exit.status();
  if (status == 0 && !entry.milestone && !exited_without_init_ && !is_terminating_)
    exited_without_init_ = rank;
  const bool was_terminated_by_us =
      is_terminating_ && (status == 128 + SIGTERM || status == 128 + SIGKILL);
  if (status != 0 && !was_terminated_by_us) note_failure(rank);
}

void RankStatusTable::note_disconnected(int rank) {
  RankStatus& entry = entries_[rank];
  entry.is_gone = true;
  if (entry.report) return;
  note_leaving(entry);
  if (is_terminating_) return;
  // When MPI loses a rank it ends the others, whose exits may reach us first. Blame the lost one.
  if (first_failed_ && entries_[*first_failed_].report.value_or(RankExit()).was_interrupted) {
    first_failed_.reset();
  }
  note_failure(rank);
}

void RankStatusTable::note_leaving(RankStatus& entry) {
  if (entry.leave_order == kHasNotLeft) entry.leave_order = ++leave_count_;
}

void RankStatusTable::note_failure(int rank) {
  if (!first_failed_ || entries_[rank].precedes(entries_[*first_failed_])) first_failed_ = rank;
}

void RankStatusTable::note_watchdog_report(std::string_view ranks, bool is_of_silence) {
  if (watchdog_report_ || first_failed_) return;
  const auto reported = parse_ranges(ranks, static_cast<int>(entries_.size()) - 1);
  if (reported) watchdog_report_ = {*reported, is_of_silence};
}

bool RankStatusTable::is_in_watchdog_report(const RankStatus& entry) const {
  return watchdog_report_ &&
         std::ranges::binary_search(watchdog_report_->ranks, &entry - entries_.data());
}

std::string RankStatusTable::named(int rank, std::string_view what) const {
  return fmt::format("rank {} on {} {}", rank, entries_[rank].host, what);
}

std::optional<Failure> RankStatusTable::first_failure() const {
  if (exited_without_init_ && has_rank_in_init()) {
    return Failure{*exited_without_init_, 1,
                   named(*exited_without_init_,
                         "ended without calling init(), while other ranks wait for it there. Every "
                         "rank must call init()")};
  }
  return watchdog_report_ ? failure_from_watchdog() : failure_of_first_rank();
}

std::optional<Failure> RankStatusTable::failure_of_first_rank() const {
  if (!first_failed_) return {};
  const RankStatus& entry = entries_[*first_failed_];
  if (!entry.error.empty()) {
    // The rank may not have exited yet, or may have been killed while it was exiting.
    const Exit exit = entry.report.value_or(RankExit()).exit;
    const int status = exit.code != 0 || exit.signal == SIGINT ? exit.status() : 1;
    const std::string what = fmt::format("exited with status {}: {}", status,
                                         entry.error.substr(0, entry.error.find('\n')));
    return Failure{*first_failed_, status, named(*first_failed_, what), true, entry.error, true};
  }
  if (!entry.report) {
    return Failure{*first_failed_, 1,
                   named(*first_failed_,
                         "is lost: its host is down or unreachable, or the `roundel` process that "
                         "supervises it was killed"),
                   false};
  }
  return Failure{*first_failed_,
                 entry.report->exit.status(),
                 named(*first_failed_, describe_exit(*entry.report)),
                 !entry.report->was_interrupted,
                 {},
                 entry.report->exit.signal == 0};
}

std::optional<Failure> RankStatusTable::failure_from_watchdog() const {
  const auto& [ranks, is_of_silence] = *watchdog_report_;
  // The others may catch their errors and save, but a silent rank will never end by itself.
  const bool is_last = is_of_silence && exit_count_ + ranks.size() >= entries_.size() &&
                       std::ranges::all_of(entries_, [&](const RankStatus& entry) {
                         return entry.report || is_in_watchdog_report(entry);
                       });
  const std::optional<Failure> reporter = failure_of_first_rank();
  if (!reporter && !is_last) return {};
  return Failure{.rank = ranks.front(),
                 .status = reporter ? reporter->status : 1,
                 .message = fmt::format(
                     "{} {} {}",
                     list([this](const RankStatus& entry) { return is_in_watchdog_report(entry); }),
                     ranks.size() == 1 ? "was" : "were",
                     is_of_silence ? "not responding" : "later than the stall limit"),
                 .was_silent = is_of_silence};
}

bool RankStatusTable::is_cause_pending() const {
  return first_failed_ &&
         std::any_of(entries_.begin(), entries_.end(), [this](const RankStatus& entry) {
           if (entry.has_reported()) return false;
           // The ranks learn of a watchdog's report at slightly different times.
           if (watchdog_report_) return !is_in_watchdog_report(entry);
           return entry.had_pending_operations || entry.precedes(entries_[*first_failed_]);
         });
}

std::vector<int> RankStatusTable::lost_ranks() const {
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < entries_.size(); ++rank) {
    if (!entries_[rank].report) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

std::string RankStatusTable::describe_unconnected() const {
  return list([](const RankStatus& entry) { return !entry.has_connected; });
}

std::string RankStatusTable::describe_missing_init() const {
  const std::string late = list([](const RankStatus& entry) { return !entry.milestone; });
  if (!has_rank_in_init() || late.empty()) return {};
  return fmt::format(
      "init() is waiting for {}, where it has not been called. Every rank must call init()", late);
}

std::string RankStatusTable::describe_unclean_exits() const {
  const std::string ranks = list([](const RankStatus& entry) {
    return entry.milestone == Milestone::kInitialized && entry.report &&
           entry.report->exit.status() == 0;
  });
  return ranks.empty() ? ""
                       : ranks +
                             " exited without shutting Roundel down, as happens with os._exit(0). "
                             "Use sys.exit(), or call shutdown() first";
}

std::string RankStatusTable::describe_still_connected() const {
  return fmt::format(
      "could not confirm the end of {}; check there for processes that are still running",
      list([](const RankStatus& entry) { return !entry.is_gone; }));
}

std::string RankStatusTable::list(const std::function<bool(const RankStatus&)>& includes) const {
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
