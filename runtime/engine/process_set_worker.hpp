// The loop that takes one process set's operations from submission to completion: cast a ballot,
// tally the total, execute what is ready, and repeat.
//
// A member enters a round when it has something new for its ballot, or when another member has
// started one and it has something pending. A member with nothing pending need not hurry, since
// nothing can be ready without it, so it answers on the next tick. So an idle process set costs
// nothing, and a blocking call takes a single round.
#pragma once

#include <mutex>
#include <unordered_set>

#include "runtime/execution/cpu_communicator.hpp"
#include "runtime/execution/executor.hpp"
#include "runtime/execution/gpu_dispatcher.hpp"
#include "runtime/negotiation/ballot.hpp"
#include "runtime/negotiation/negotiator.hpp"
#include "runtime/negotiation/stalemate.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// One rank's state for one process set or process group, with the coroutine that negotiates and
/// executes its operations. It has no thread: the Engine polls it. Any thread may call the methods
/// up to leave(); poll() and those after it need the engine's progress lock.
class ProcessSetWorker {
 public:
  /// What the engine tells the worker with each poll.
  struct PollInput {
    bool answer_when_idle = false;  // true on a tick: enter a round even with nothing pending
    WaitId wait = 0;                // the wait that blocks this rank's program, if any
    bool can_defer = false;         // whether that wait has Defer::kWhenAllBlocked
  };
  /// A stalemate that a round has found.
  struct Stalemate {
    WaitId wait = 0;  // this rank's wait in it, or 0 if there is no stalemate
    bool someone_defers = false;
  };

  /// `ranks` are sorted and include this rank.
  ProcessSetWorker(const RankContext& context, int id, std::vector<int> ranks);

  [[nodiscard]] int id() const { return id_; }
  [[nodiscard]] bool belongs_to(const RankContext& context) const { return context_ == &context; }
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  [[nodiscard]] const Completion& opened() const { return opened_; }
  [[nodiscard]] const Completion& closed() const { return closed_; }
  /// The transport of host tensors, in words. It is valid once the worker has opened.
  [[nodiscard]] std::string_view path() const { return cpu_.path; }

  /// Queues an operation, new or ended. Throws UsageError if one of the same name, or a join, is in
  /// flight, and CollectiveError if the worker has closed.
  void submit(std::shared_ptr<Operation> operation);
  /// If a CUDA graph has captured an operation since the last call, returns that graph's number
  /// among those of this process set.
  std::optional<std::uint64_t> end_capture();
  /// Asks all members to close the process set. Operations that are not ready by then fail.
  void leave(Departure why, const std::string& failure = {});

  /// Advances the coroutine a little, and returns whether it made progress. If it throws, call
  /// close().
  bool poll(const PollInput& input);
  /// Fails every operation, now and later, with `reason`.
  void close(const std::string& reason);
  /// Whether it is in a round or a transfer, or has anything pending.
  [[nodiscard]] bool is_busy() const;
  /// The operations on GPU tensors that are not done.
  std::vector<std::shared_ptr<Operation>> gpu_operations();
  /// Whether NCCL may still be waiting for the members, although their operations count as done.
  [[nodiscard]] bool has_work_on_gpu() const;
  /// How many ranks in a row may have to poll before a round ends here. It is 0 if all that this
  /// worker waits for rings the doorbell, as messages and GPUs do not.
  [[nodiscard]] std::size_t polled_hops() const;
  /// Whether a round since `wait` began has found no operation ready.
  [[nodiscard]] bool has_reported(WaitId wait) const { return !detector_.has_news(wait); }
  /// The stalemate that the last poll found, if any.
  [[nodiscard]] const Stalemate& stalemate() const { return stalemate_; }
  /// The error for which some member closed the process set, if any. It is valid after the close.
  [[nodiscard]] const std::string& failure_heard() const { return ballot_.failure; }
  /// The members that asked to close the process set. It is valid after the close.
  [[nodiscard]] const RankSet& leavers() const { return ballot_.leaving; }

  /// These are for the watchdog. The operations are in the order of their submission.
  [[nodiscard]] const std::list<std::shared_ptr<Operation>>& pending() const { return accepted_; }
  [[nodiscard]] bool has_run_before(const Operation& operation) const {
    return negotiator_.knows(operation);
  }
  [[nodiscard]] bool is_in_rendezvous() const { return is_rendezvous(id_) && !opened_.done(); }
  [[nodiscard]] bool is_in_round() const { return !between_rounds_ && !is_in_rendezvous(); }
  /// Whether the worker will stay as it is until a member submits or leaves.
  [[nodiscard]] bool is_settled() const {
    return is_in_rendezvous() || (between_rounds_ && !has_requests() && !negotiator_.has_news());
  }
  /// How many polls have made progress.
  [[nodiscard]] std::uint64_t progress_count() const { return progress_count_; }

 private:
  /// Returns false if an operation of that name is in flight. It needs the inbox's mutex.
  bool claim_name(Operation& operation);
  Task serve();
  [[nodiscard]] std::string reason_for_closing() const;
  [[nodiscard]] bool has_requests() const {
    return has_submissions_ || departure_ != Departure::kNone;
  }
  bool wants_round();
  void cast();
  void tally();
  Operation& operation_for(const Verdict& verdict);
  Task execute(Executor& executor, std::size_t group_rank);
  Task refuse_what_needs_joined_ranks();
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
  std::atomic<bool> has_submissions_{false};
  std::atomic<std::size_t> gpu_operation_count_{0};

  // The inbox holds submissions until the next ballot. Submitting threads take its mutex and not
  // the progress lock, so they never wait for a poll.
  std::mutex inbox_mutex_;
  std::list<std::shared_ptr<Operation>> inbox_;
  std::unordered_set<std::string_view> names_in_flight_;
  bool has_joined_ = false;
  bool has_captured_ = false;
  std::uint64_t graphs_ = 0;
  std::string failure_to_tell_;
  std::optional<std::string> closed_because_;

  std::list<std::shared_ptr<Operation>> accepted_;  // taken from the inbox, and not yet done
  Negotiator negotiator_;
  StalemateDetector detector_;
  Ballot ballot_;
  Operation* carried_ = nullptr;    // the operation that the ballot's piggyback was offered
  Operation* delivered_ = nullptr;  // the same, once the piggyback has given it its result
  std::vector<Verdict> verdicts_;
  std::vector<Operation*> ready_;
  PollInput input_;
  Stalemate stalemate_;
  bool between_rounds_ = false;
  std::uint64_t progress_count_ = 0;
  std::uint64_t rounds_ = 0;
  CpuCommunicator cpu_;
  GpuDispatcher gpu_;
  std::optional<Task> task_;
};

}  // namespace roundel
