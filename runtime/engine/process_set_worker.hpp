// One process set's way from submission to completion: vote, tally, execute, and again.
//
// A member votes when it has news, or when another has begun a round and it has something pending.
// With nothing pending it need not hurry, since nothing can be ready without it, and it answers on
// the slow tick. So an idle set costs nothing, and a blocking call takes a single round.
#pragma once

#include <mutex>
#include <unordered_set>

#include "runtime/execution/cpu_communicator.hpp"
#include "runtime/execution/gpu_dispatcher.hpp"
#include "runtime/negotiation/negotiator.hpp"
#include "runtime/negotiation/stalemate.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// The first group of calls is for any thread; the second needs the engine's progress lock.
class ProcessSetWorker {
 public:
  /// What the engine knows at this step.
  struct Cue {
    bool answer_when_idle = false;
    WaitId wait = 0;
    bool can_defer = false;
  };
  struct Stalemate {
    WaitId wait = 0;
    bool someone_defers = false;
  };

  /// `ranks` are sorted and include this rank.
  ProcessSetWorker(const RankContext& context, int id, std::vector<int> ranks);

  [[nodiscard]] int id() const { return id_; }
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  [[nodiscard]] const Completion& opened() const { return opened_; }
  [[nodiscard]] const Completion& closed() const { return closed_; }
  /// How host tensors travel, in words. Any thread may ask once it has opened.
  [[nodiscard]] std::string_view path() const { return cpu_.path; }

  /// Throws UsageError if the name or a join is in flight, and CollectiveError if the lane has
  /// closed.
  void submit(std::shared_ptr<Operation> operation);
  /// Asks the members to close the lane. What is not ready by then fails.
  void leave(Departure why, const std::string& failure = {});

  /// Takes one short step, and says whether there was one to take. After a throw, call close().
  bool step(const Cue& cue);
  /// Fails every operation, now and later, with `reason`.
  void close(const std::string& reason);
  [[nodiscard]] bool is_busy() const;
  /// Whether NCCL may be waiting for the members, although their operations are done.
  [[nodiscard]] bool has_work_on_gpu() const;
  [[nodiscard]] bool needs_polling() const { return cpu_.needs_polling || gpu_.needs_polling(); }
  /// Whether a round has shown that nothing which `wait` could be waiting for is ready.
  [[nodiscard]] bool has_reported(WaitId wait) const { return !detector_.has_news(wait); }
  /// What the last step found, if anything.
  [[nodiscard]] const Stalemate& stalemate() const { return stalemate_; }
  /// Once it has closed: the failure for which some member left, if that is why.
  [[nodiscard]] const std::string& failure_heard() const { return ballot_.failure; }
  /// Once it has closed: the members that asked for it.
  [[nodiscard]] const RankSet& leavers() const { return ballot_.leaving; }

  /// These are for the watchdog. The operations are in the order of their submission.
  [[nodiscard]] const std::list<std::shared_ptr<Operation>>& pending() const { return accepted_; }
  [[nodiscard]] bool has_run_before(const Operation& one) const { return negotiator_.knows(one); }
  [[nodiscard]] bool awaits_members() const { return is_rendezvous(id_) && !opened_.done(); }
  [[nodiscard]] bool is_in_round() const { return !between_rounds_ && !awaits_members(); }
  /// Whether it will stay as it is until a member submits or leaves.
  [[nodiscard]] bool is_settled() const {
    return awaits_members() || (between_rounds_ && !is_called_on() && !negotiator_.has_news());
  }
  [[nodiscard]] std::uint64_t steps() const { return steps_; }

 private:
  Task serve();
  [[nodiscard]] std::string reason_for_closing() const;
  [[nodiscard]] bool is_called_on() const { return has_mail_ || departure_ != Departure::kNone; }
  bool wants_to_vote();
  void cast();
  void tally();
  Operation& operation_for(const Verdict& verdict);
  Task refuse_what_needs_the_absent();
  Task run_on_gpu();
  void count_transfers(int change);
  void finish(Operation& operation, std::string error = {});
  void refuse(Operation& operation, std::string_view reason);
  [[nodiscard]] std::string failure(const Operation& operation, std::string_view reason) const;

  const RankContext* context_;
  trace::EventBuffer* events_;
  trace::StepMeter* meter_;  // null without a report
  int id_;
  std::vector<int> ranks_;
  Completion opened_;
  Completion closed_;
  std::atomic<Departure> departure_{Departure::kNone};
  std::atomic<bool> has_mail_{false};

  // Submitters take this and not the progress lock, so they never wait for a step.
  std::mutex inbox_mutex_;
  std::list<std::shared_ptr<Operation>> inbox_;
  std::unordered_set<std::string_view> names_in_flight_;
  bool has_joined_ = false;
  std::string failure_to_tell_;
  std::optional<std::string> closed_because_;

  std::list<std::shared_ptr<Operation>> accepted_;
  Negotiator negotiator_;
  StalemateDetector detector_;
  Ballot ballot_;
  std::vector<Verdict> verdicts_;
  std::vector<Operation*> ready_;
  Cue cue_;
  Stalemate stalemate_;
  bool between_rounds_ = false;
  std::uint64_t steps_ = 0;
  std::uint64_t rounds_ = 0;
  CpuCommunicator cpu_;
  GpuDispatcher gpu_;
  std::optional<Task> task_;
};

}  // namespace roundel
