// The reducer: one optimizer's step, as a state machine. It makes the gradients final by the end of
// the backward pass, or else in step(). docs/architecture.md has a diagram of its states.
//
// It does no I/O and never blocks. The framework reports events to it, and it starts operations
// through a Network. After an event that *may wait*, the caller loops while awaited() names
// something: it waits for that, and then calls arrived(), deferred() or failed().
#pragma once

#include "runtime/base/defer.hpp"
#include "runtime/reducer/accumulation.hpp"
#include "runtime/reducer/marks.hpp"
#include "runtime/reducer/overlap.hpp"
#include "runtime/reducer/parameter_list.hpp"
#include "runtime/reducer/sync.hpp"

namespace roundel::reducer {

enum class State : std::uint8_t {
  kIdle,          // nothing is known of the gradients, so any there are count as this member's own
  kBackward,      // a pass is under way, and buckets may have left
  kAccumulating,  // passes have ended with no sync, so the gradients are this member's own
  kReducing,      // it has voted for a reduction
  kDeferred,      // the same, and backward() has returned, since others wait for it elsewhere
  kFailed,        // a pass has raised after a bucket had left, and it has voted so
  kFinal,         // the gradients are totals, the same on every member
  kConfirming,    // the same, and from step() it has voted that it is ready
  kStepped,       // a step has used the totals, which the program may or may not have cleared
};

/// What a member passes to begin_step().
struct StepRequest {
  std::int64_t rates = 0;               // a hash of the learning rates
  std::optional<std::int64_t> batch{};  // a hash of the batch's place in the data, if that is known
  bool trusts_replaced = false;         // whether a replaced gradient counts as reduced
};

/// What the members have to do or look into before they update their weights. It is the same on all
/// of them but for the last two fields, and in a usual step it is empty.
struct StepChecks {
  bool has_reduced = false;  // the gradients became final only in step()
  /// The group rank whose gradients all must take, followed by accept_totals().
  std::optional<std::size_t> leader{};
  bool changed_totals = false;  // these four are as in StepStatus
  bool changed_unreduced = false;
  bool rates_differ = false;
  bool batches_differ = false;
  double growth = 1;  // see Accumulation
  /// Whether the unreduced gradients were changed, if at all, only between the last pass of an
  /// accumulation and step().
  bool is_last_change_only = false;

  [[nodiscard]] bool is_empty() const {
    return !has_reduced && !leader && !changed_totals && !changed_unreduced && !rates_differ &&
           !batches_differ;
  }
};

/// How far an optimizer has got towards its next step, as a checkpoint keeps it.
struct Progress {
  std::size_t passes = 0;   // since the last sync
  bool is_pending = false;  // whether it has gradients that no step has used
  bool are_totals = false;  // whether those have been reduced
};

/// The last backward pass that ran some optimizer's sync on this rank, while other ranks took part
/// from step(). All of a rank's Reducers share one.
using UnevenPass = std::optional<std::int64_t>;

/// One member's state machine. One thread at a time, except that two may report accumulations under
/// a common lock. Errors are CollectiveErrors.
class Reducer {
 public:
  /// The references must outlive it.
  Reducer(Member member, ReduceOp op, Network& network, Optimizer& optimizer, UnevenPass& uneven);

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] Accumulation& accumulation() { return accumulation_; }
  [[nodiscard]] Optimizer& optimizer() const { return *optimizer_; }
  [[nodiscard]] const Plan& plan() { return *parameters_.plan(*optimizer_); }
  /// Whether the program is seen to have changed a gradient since it last became final, or a pass
  /// that ran no sync ended.
  [[nodiscard]] bool has_changed_gradients() const { return marks_.change() != Change::kNone; }
  /// Whether buckets leave during the pass that is under way.
  [[nodiscard]] bool overlaps() const { return overlap_.is_on(); }

  /// Takes the parameters over from any other Reducer. No sync may be open.
  void set_parameters(std::vector<Entry> entries, Groups groups, std::size_t bucket_size);
  /// Calls Optimizer::refresh(), unless a sync is open.
  void refresh();

  // The events of a backward pass.

  /// Ends a sync that is using the parameter's gradient. It may wait.
  void make_way_for(const Parameter& parameter);
  void before_accumulation(Parameter& parameter);
  /// Call it ahead of after_accumulation() for the first gradient of a pass, or of a nested pass.
  void enter_pass(Parameter& first);
  void after_accumulation(Parameter& parameter);
  /// Returns whether it has voted. Then call finish_pass(), once all optimizers have had this call.
  bool end_pass();
  /// Completes the sync that end_pass() has started. It may wait.
  void finish_pass();
  /// Reports that the pass has raised an exception.
  void fail_pass();

  // The events of a step. All but the last may wait.

  /// Ends the sync that backward passes have left open, if any. Call it before synchronize() or
  /// begin_step().
  void settle();
  /// Unless the gradients are final, runs a sync as the end of a pass would.
  void synchronize();
  /// Takes part in syncs until every member is in step(). Then checks() says what is left to do.
  void begin_step(const StepRequest& request);
  [[nodiscard]] const StepChecks& checks() const { return checks_; }
  void end_step();

  // The events of join(), in their order.

  /// Adds the passes that ran no sync to the step that the others are yet to take.
  void hand_over();
  /// Waits for the sync that hand_over() has started. If the other members need this one in another
  /// collective first, the sync stays in flight.
  void finish_handing_over();
  /// Drops a sync that is still in flight: later ones have taken its place.
  void end_join();

  /// Notes that the gradients have been made the same on all members, other than by a sync.
  void accept_totals();
  [[nodiscard]] Progress progress() const;
  /// Continues from gradients that have just been restored from a checkpoint.
  void resume(const Progress& progress);

  // Waiting.

  /// What the last event waits for, or kClosed if it has ended.
  [[nodiscard]] Stage awaited() const {
    return call_ == Call::kNone ? Stage::kClosed : sync_.stage();
  }
  /// When that wait should end although nothing has arrived.
  [[nodiscard]] Defer patience() const;
  void arrived();
  void deferred();
  /// Drops the sync, because the wait has thrown CollectiveError, or arrived() has thrown.
  void failed();
  /// Leaves the sync in flight for the next event, because something else has ended the wait.
  void interrupted() { call_ = Call::kNone; }

 private:
  /// The event that is waiting for the sync.
  enum class Call : std::uint8_t {
    kNone,
    kNextPass,  // a pass has met the sync of an earlier one
    kMidPass,   // a pass accumulates a second time into a bucket that has left
    kEndOfPass,
    kSynchronize,  // or settle()
    kStep,
    kJoin,
  };

  Sync& open_sync();
  void vote_after_backward();
  void vote_from_step();
  void end_sync();
  void conclude_step(const Outcome& outcome);
  void prepare_for_step();
  void claim_parameters();
  void add_pass();
  void resume_accumulation(const Parameter& first);
  [[nodiscard]] double growth_of_unreduced(const Parameter* ignored);
  void add_to_totals(const Parameter* accumulated);
  void activate_carry();
  void note_totals(std::span<Parameter* const> parameters, double lost_share);

  Member member_;
  ReduceOp op_;
  Optimizer* optimizer_;
  UnevenPass* uneven_pass_;
  ParameterList parameters_{*this};
  Carry carry_;
  Sync sync_;
  Overlap overlap_;
  Accumulation accumulation_;
  Marks marks_;  // of the moment at which it entered kAccumulating, kDeferred, kFinal or kStepped

  State state_ = State::kIdle;
  Call call_ = Call::kNone;

  // Of the pass under way.
  bool follows_unreduced_ = false;            // whether it began in kAccumulating
  const Parameter* first_ = nullptr;          // the first to accumulate. Passes mostly start alike
  const Parameter* gets_gradient_ = nullptr;  // one that is about to accumulate, and has none

  // Since the last sync.
  bool dropped_totals_ = false;     // the program has cleared totals that no step had used
  bool dropped_unreduced_ = false;  // or the gradients of an accumulation
  bool missed_a_total_ = false;     // a pass has added to a total before the carry was active

  // Since the last step.
  std::optional<std::int64_t> reduced_in_;  // the pass that ran the last sync
  bool was_uneven_ = false;                 // see Outcome::is_uneven()
  bool has_led_ = false;                    // it was uneven, and this member came from a pass
  bool is_behind_ = false;                  // see StepStatus
  StepStatus step_status_;  // the part of its vote that stays the same throughout step()
  bool trusts_replaced_ = false;
  bool is_part_way_ = false;  // whether step() has begun in kAccumulating
  StepChecks checks_;

  bool has_stepped_ = false;
  bool has_run_backward_ = false;  // see StepStatus
  bool clears_unseen_ = false;  // the program zeroes its gradients in a way that changes no stamp
  bool has_deferred_ = false;
};

}  // namespace roundel::reducer
