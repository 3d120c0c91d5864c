// How far each rank has got, and whose fault it is when a job fails.
#pragma once

#include <climits>
#include <tuple>

#include "common/milestone.hpp"
#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// A plain value.
struct Failure {
  int rank;
  int status;
  std::string message;
  bool is_ranks_own = true;  // and not the doing of the driver or the scheduler
  std::string error{};       // the uncaught exception that made it known, if one did
  bool has_exited = false;   // with a status, and was not killed, silent or lost
  bool was_silent = false;   // to the other ranks, whether or not its supervisor answers
};

/// One rank's failure makes the others' collectives fail, and they may be quicker to exit. So ranks
/// that were let down come last, and the rest are ordered by when they began to leave. A plain
/// value.
class Roster {
 public:
  explicit Roster(const Shares& shares);

  void arrive(int rank, std::string host);
  void reach(int rank, Milestone milestone, std::string_view text = {});
  void exit(int rank, const RankExit& report);
  /// Its supervisor has gone. That is nothing new if it has exited.
  void lose(int rank);
  /// From now on, a rank that dies of a signal has only done as it was told.
  void dismiss() { is_dismissed_ = true; }

  [[nodiscard]] std::optional<Failure> first_failure() const;
  /// Whether a rank could yet prove to have failed first, or is about to print an error of its own.
  [[nodiscard]] bool is_blame_open() const;
  /// Whether the ranks are leaving because the hosts have changed.
  [[nodiscard]] bool is_restarting() const { return is_restarting_; }
  [[nodiscard]] bool is_preempted() const { return is_preempted_; }
  [[nodiscard]] bool have_all_exited() const;
  /// Those whose end was never reported.
  [[nodiscard]] std::vector<int> lost_ranks() const;

  /// Such as "ranks 2-3 on b", of those that have not arrived.
  [[nodiscard]] std::string absentees() const;
  [[nodiscard]] bool has_rank_in_init() const { return in_init_ > 0; }
  /// A sentence on the ranks that others are waiting for in init(), or nothing.
  [[nodiscard]] std::string latecomers() const;
  /// The same on those that have exited with 0 while they were still in the job.
  [[nodiscard]] std::string quitters() const;
  /// The same on those whose supervisors are still there.
  [[nodiscard]] std::string unheard() const;

 private:
  static constexpr int kHasNotLeft = INT_MAX;

  struct Entry {
    std::string host;
    bool has_arrived = false;
    std::optional<Milestone> milestone{};
    std::optional<RankExit> report{};
    bool is_gone = false;  // its supervisor is
    bool was_let_down = false;
    bool was_cut_short = false;
    std::string error{};
    int departure = kHasNotLeft;  // its place in the order of leaving

    [[nodiscard]] bool has_spoken() const { return report || is_gone || !error.empty(); }
    [[nodiscard]] bool precedes(const Entry& other) const {
      return std::tie(was_let_down, departure) < std::tie(other.was_let_down, other.departure);
    }
  };

  /// What the watchdog of one rank has found of others.
  struct Accusation {
    std::vector<int> ranks;
    bool is_of_silence;
  };

  void accuse(std::string_view ranks, bool is_of_silence);
  [[nodiscard]] bool is_accused(const Entry& entry) const;
  [[nodiscard]] std::optional<Failure> failure_of_accused() const;
  [[nodiscard]] std::optional<Failure> failure_of_culprit() const;
  [[nodiscard]] std::string named(int rank, std::string_view what) const;
  void depart(Entry& entry);
  void blame(int rank);
  [[nodiscard]] std::string list(const std::function<bool(const Entry&)>& includes) const;

  std::vector<Entry> entries_;
  int departures_ = 0;
  int in_init_ = 0;
  std::optional<int> culprit_;
  std::optional<int> deserter_;  // the first to succeed without calling init()
  std::optional<Accusation> accusation_;
  bool is_dismissed_ = false;
  bool is_restarting_ = false;
  bool is_preempted_ = false;
};

}  // namespace roundel::launcher
