// How far each rank has got, and which rank caused a job to fail.
#pragma once

#include <algorithm>
#include <climits>
#include <tuple>

#include "common/milestone.hpp"
#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// The failure that ended a job, and the rank that caused it. A plain value.
struct Failure {
  int rank;
  int status;
  std::string message;
  /// False if the MPI launcher or the scheduler killed the rank, or its supervisor disconnected.
  bool is_ranks_own = true;
  std::string error{};      // the uncaught exception that the rank reported, if any
  bool has_exited = false;  // it exited with a status, and was not killed, silent or lost
  bool was_silent = false;  // it did not answer other ranks, though its supervisor may answer
};

/// The status of every rank, from which it finds the rank that failed first. One rank's failure
/// makes the others' collectives fail, and they may be quicker to exit. So ranks that reported a
/// failed peer come last, and the rest are ordered by when they began to leave. A plain value.
class RankStatusTable {
 public:
  explicit RankStatusTable(const HostShares& shares);

  void note_connected(int rank, std::string host);
  void note_milestone(int rank, Milestone milestone, std::string_view text = {});
  void note_exit(int rank, const RankExit& report);
  /// The rank's supervisor has disconnected. That is a failure unless the rank's exit came first.
  void note_disconnected(int rank);
  /// The launcher is about to end the ranks. From now on, dying of SIGTERM or SIGKILL is no
  /// failure.
  void note_terminating() { is_terminating_ = true; }

  [[nodiscard]] std::optional<Failure> first_failure() const;
  /// Whether a rank could yet prove to have failed first, or is about to print an error of its own.
  [[nodiscard]] bool is_cause_pending() const;
  /// Whether the ranks are leaving because the hosts have changed.
  [[nodiscard]] bool is_restarting() const { return is_restarting_; }
  [[nodiscard]] bool is_preempted() const { return is_preempted_; }
  [[nodiscard]] bool have_all_exited() const { return exit_count_ == entries_.size(); }
  /// The ranks whose exit was never reported.
  [[nodiscard]] std::vector<int> lost_ranks() const;

  /// A message such as "rank 2 on b " + `what`.
  [[nodiscard]] std::string named(int rank, std::string_view what) const;
  /// Lists the ranks whose supervisors have not connected, as in "ranks 2-3 on b".
  [[nodiscard]] std::string describe_unconnected() const;
  [[nodiscard]] bool has_rank_called_init() const {
    return std::ranges::any_of(entries_,
                               [](const auto& entry) { return entry.milestone.has_value(); });
  }
  [[nodiscard]] bool has_rank_in_init() const { return in_init_ > 0; }
  /// A message on the ranks that have not called init() while others wait in it, or empty.
  [[nodiscard]] std::string describe_missing_init() const;
  /// A message on the ranks that exited with 0 without shutting Roundel down, or empty.
  [[nodiscard]] std::string describe_unclean_exits() const;
  /// A message on the ranks whose supervisors have not disconnected.
  [[nodiscard]] std::string describe_still_connected() const;

 private:
  static constexpr int kHasNotLeft = INT_MAX;

  /// The status of one rank.
  struct RankStatus {
    std::string host;
    bool has_connected = false;
    std::optional<Milestone> milestone{};
    std::optional<RankExit> report{};
    bool is_gone = false;  // its supervisor has disconnected
    bool saw_peer_fail = false;
    bool had_pending_operations = false;
    std::string error{};
    int leave_order = kHasNotLeft;  // its position in the order of leaving

    [[nodiscard]] bool has_reported() const { return report || is_gone || !error.empty(); }
    [[nodiscard]] bool precedes(const RankStatus& other) const {
      return std::tie(saw_peer_fail, leave_order) <
             std::tie(other.saw_peer_fail, other.leave_order);
    }
  };

  /// The ranks that another rank's watchdog has found silent, or later than the stall limit.
  struct WatchdogReport {
    std::vector<int> ranks;
    bool is_of_silence;
  };

  void note_watchdog_report(std::string_view ranks, bool is_of_silence);
  [[nodiscard]] bool is_in_watchdog_report(const RankStatus& entry) const;
  [[nodiscard]] std::optional<Failure> failure_from_watchdog() const;
  [[nodiscard]] std::optional<Failure> failure_of_first_rank() const;
  void note_leaving(RankStatus& entry);
  void note_failure(int rank);
  [[nodiscard]] std::string list(const std::function<bool(const RankStatus&)>& includes) const;

  std::vector<RankStatus> entries_;
  int leave_count_ = 0;
  std::size_t exit_count_ = 0;
  int in_init_ = 0;
  std::optional<int> first_failed_;
  std::optional<int> exited_without_init_;  // the first rank to exit with 0 without calling init()
  std::optional<WatchdogReport> watchdog_report_;
  bool is_terminating_ = false;
  bool is_restarting_ = false;
  bool is_preempted_ = false;
};

}  // namespace roundel::launcher
