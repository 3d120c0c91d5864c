#include "runtime/reducer/reducer.hpp"

#include <fmt/format.h>

#include <functional>
#include <limits>

#include "runtime/reducer/messages.hpp"

namespace roundel::reducer {
namespace {

std::string after_deferral(std::string_view consequence) {
  return fmt::format(messages::kDeferred, consequence);
}

}  // namespace

Reducer::Reducer(Member member, ReduceOp op, Network& network, Optimizer& optimizer,
                 UnevenPass& uneven)
    : member_(member),
      op_(op),
      optimizer_(&optimizer),
      uneven_pass_(&uneven),
      carry_(op, member.group_rank, member.group_size),
      sync_(member, op, carry_, network) {}

// Parameters

void Reducer::set_parameters(std::vector<Entry> entries, Groups groups, std::size_t bucket_size) {
  parameters_.assign(std::move(entries), std::move(groups), bucket_size);
  if (carry_.is_active()) parameters_.announce_accumulations();
  claim_parameters();
}

void Reducer::claim_parameters() {
  const bool is_in_pass = state_ == State::kBackward;
  if (state_ == State::kAccumulating || (is_in_pass && follows_unreduced_)) parameters_.owe_plan();
  if (state_ == State::kFinal || state_ == State::kStepped) state_ = State::kIdle;
  overlap_.end();
  parameters_.claim([](Reducer& previous) {
    previous.overlap_.end();
    previous.parameters_.lose_one();
  });
}

void Reducer::refresh() {
  if (!sync_.is_open()) optimizer_->refresh();
}

// A backward pass

void Reducer::make_way_for(const Parameter& parameter) {
  if (state_ == State::kDeferred) return;  // enter_pass() refuses that
  if (sync_.has_voted()) {
    call_ = Call::kNextPass;
  } else if (sync_.has_sent(parameter)) {
    // Reentrant checkpointing accumulates twice into a shared parameter, here after its bucket has
    // left. The sync has to end first, and another follows.
    activate_carry();
    vote_after_backward();
    reduced_in_ = optimizer_->pass_number();
    call_ = Call::kMidPass;
  }
}

void Reducer::before_accumulation(Parameter& parameter) {
  add_to_totals(nullptr);
  carry_.before_accumulation(parameter);
  gets_gradient_ = parameter.form() == Form::kAbsent ? &parameter : nullptr;
}

void Reducer::enter_pass(Parameter& first) {
  if (state_ == State::kDeferred) throw CollectiveError(after_deferral(messages::kChangedInFlight));
  if (sync_.has_voted()) throw CollectiveError(messages::kInterrupted);
  if (state_ == State::kAccumulating) resume_accumulation(first);
  if (state_ == State::kFinal) dropped_totals_ = marks_.are_dropped();
  add_to_totals(&first);
  if (state_ != State::kBackward) follows_unreduced_ = state_ == State::kAccumulating;
  state_ = State::kBackward;
  has_run_backward_ = true;
  // Passes mostly start with the same parameter. Its before_accumulation() hook alone thus gives
  // early warning that the next pass is about to add to totals.
  if (std::exchange(first_, &first) != &first) first.announce_accumulations();
  if (sync_.is_open()) return;
  optimizer_->refresh();
  if (!overlap_.is_on()) overlap_.begin(parameters_.plan(*optimizer_));
}

void Reducer::after_accumulation(Parameter& parameter) {
  if (state_ == State::kDeferred) throw CollectiveError(after_deferral(messages::kChangedInFlight));
  carry_.after_accumulation(parameter);
  const auto bucket = overlap_.advance(&parameter, &parameter == gets_gradient_);
  if (bucket && accumulation_.next_pass_reduces()) open_sync().send_early(*bucket);
}

bool Reducer::end_pass() {
  if (state_ != State::kBackward) return false;  // a hook has called step()
  overlap_.advance(nullptr, false);
  overlap_.end();
  if (!sync_.is_open() && !accumulation_.next_pass_reduces()) {
    add_pass();
    return false;
  }
  accumulation_.end_with_sync();
  vote_after_backward();
  return true;
}

void Reducer::finish_pass() {
  if (!sync_.has_voted()) return;
  reduced_in_ = optimizer_->pass_number();
  call_ = Call::kEndOfPass;
}

void Reducer::fail_pass() {
  if (state_ != State::kBackward) return;
  overlap_.end();
  state_ = sync_.is_open() ? State::kFailed : State::kIdle;
  if (sync_.is_open()) sync_.vote_failed();
}

void Reducer::add_pass() {
  ++accumulation_.passes;
  parameters_.plan(*optimizer_);  // so that a parameter which is frozen next is known to be owed
  marks_.take(parameters_.entries());
  optimizer_->measure();
  state_ = State::kAccumulating;
}

/// Notes what the program has done since the last pass. This one has so far changed only `first`.
void Reducer::resume_accumulation(const Parameter& first) {
  bool are_dropped = marks_.are_dropped();
  if (!are_dropped && marks_.change(&first) != Change::kNone) {
    const double growth = growth_of_unreduced(&first);
    accumulation_.growth *= growth;
    are_dropped = growth == 0;
  }
  if (!are_dropped) return;
  accumulation_.passes = 0;
  accumulation_.growth = 1;
  dropped_unreduced_ = true;
}

double Reducer::growth_of_unreduced(const Parameter* ignored) {
  const double growth = optimizer_->growth(ignored);
  if (growth == 0) return 0;
  if (is_plain_division(growth)) return 1;
  // If no member's gradient needed clipping, neither would their mean, but their sum might.
  const bool may_be_clipped = op_ == ReduceOp::kSum && marks_.change(ignored) != Change::kNone;
  return may_be_clipped ? std::numeric_limits<double>::infinity() : growth;
}

/// Activates the carry if totals are about to be reduced again. A pass has so far added only to the
/// gradient of `accumulated`, if any.
void Reducer::add_to_totals(const Parameter* accumulated) {
  const bool are_unused = state_ == State::kFinal || state_ == State::kConfirming;
  const bool may_be_kept = state_ == State::kStepped && has_run_backward_ && !clears_unseen_;
  if (carry_.is_active() || (!are_unused && !may_be_kept)) return;
  std::vector<Parameter*> totals = are_unused ? marks_.survivors() : marks_.untouched(accumulated);
  const bool has_missed_one = std::erase(totals, accumulated) != 0;
  // The program may have zeroed its gradients without changing their stamps. Reading them may wait
  // for a GPU, so once they are found to be zero, they are assumed to be so in every later step.
  if (!are_unused && !totals.empty()) {
    clears_unseen_ = std::all_of(totals.begin(), totals.end(), std::mem_fn(&Parameter::is_zero));
    if (clears_unseen_) return;
  }
  missed_a_total_ = has_missed_one;
  if (totals.empty()) return;
  activate_carry();
  carry_.after_sync(totals, 0);
}

void Reducer::activate_carry() {
  if (!carry_.is_active()) parameters_.announce_accumulations();
  carry_.activate();
}

// A step

void Reducer::settle() {
  if (state_ == State::kDeferred && marks_.change() != Change::kNone) {
    throw CollectiveError(after_deferral(messages::kChangedInFlight));
  }
  is_part_way_ = false;
  if (sync_.is_open()) fail_pass();
  if (sync_.has_voted()) call_ = Call::kSynchronize;
}

void Reducer::prepare_for_step() {
  overlap_.end();
  accumulation_.passes = 0;
  optimizer_->refresh();
  if (parameters_.has_lost()) claim_parameters();
  if (state_ == State::kStepped) add_to_totals(nullptr);
}

void Reducer::synchronize() {
  prepare_for_step();
  accumulation_.growth = 1;  // a program that asks for the reduction knows what it has changed
  if (state_ == State::kFinal && marks_.change() == Change::kNone) return;
  add_to_totals(nullptr);
  vote_after_backward();
  call_ = Call::kSynchronize;
}

void Reducer::begin_step(const StepRequest& request) {
  prepare_for_step();
  if (std::exchange(accumulation_.syncs_since_restore, std::nullopt).value_or(0) > 1) {
    optimizer_->warn(messages::kLongFirstStep);
  }
  is_part_way_ = state_ == State::kAccumulating;
  double growth = std::exchange(accumulation_.growth, 1);
  const bool is_last_change_only = growth == 1;
  if (is_part_way_) growth *= growth_of_unreduced(nullptr);
  checks_ = {.growth = growth == 0 ? 1 : growth, .is_last_change_only = is_last_change_only};
  trusts_replaced_ = request.trusts_replaced;
  step_status_ = {.stepping = 1,
                  .changed_unreduced = flag(checks_.growth != 1),
                  .rates = SharedHash::of(request.rates),
                  .batch = SharedHash::of(request.batch)};
  vote_from_step();
}

void Reducer::vote_from_step() {
  StepStatus status = step_status_;
  const bool has_totals = state_ == State::kFinal;
  // A member that is going to take the leader's gradients may do what it likes with its own.
  const Change change = has_totals && !was_uneven_ ? marks_.change() : Change::kNone;
  const bool is_changed = change != Change::kNone;
  status.has_unreduced = flag(!has_totals);
  status.replaced_totals = flag(change == Change::kReplaced && !trusts_replaced_);
  // Changes on a GPU are not reported, because comparing the gradients would synchronise with the
  // device in every step that clips.
  status.changed_totals = flag(is_changed && plan().is_on_cpu);
  status.withholds = flag(has_totals && carry_.allows_withholding() &&
                          status.replaced_totals == 0 && (!is_changed || marks_.has_survivor()));
  const auto precedence = static_cast<std::int32_t>(member_.group_size - member_.group_rank);
  const bool leads = has_led_ || (reduced_in_ && reduced_in_ == *uneven_pass_);
  status.has_run_backward = flag(has_run_backward_);
  status.is_behind = flag(is_behind_);
  status.is_not_behind = is_behind_ ? 0 : precedence;
  status.leads = leads ? precedence : 0;
  open_sync().vote(status);
  state_ = has_totals ? State::kConfirming : State::kReducing;
  call_ = Call::kStep;
}

void Reducer::end_step() {
  if (state_ == State::kFinal) {
    marks_.take(parameters_.entries());
    state_ = State::kStepped;
  }
  reduced_in_.reset();
  was_uneven_ = has_led_ = false;
  parameters_.settle_debts();
  if (!carry_.is_active()) return;
  for (const Entry& entry : parameters_.entries()) {
    carry_.after_step(*entry.parameter, has_run_backward_);
  }
}

// join() and checkpoints

void Reducer::hand_over() {
  if (sync_.is_open() || state_ != State::kAccumulating || marks_.are_dropped()) return;
  open_sync().send_rest();
  sync_.vote({.joining = 1});
  state_ = State::kReducing;
}

void Reducer::finish_handing_over() {
  if (sync_.has_voted()) call_ = Call::kJoin;
}

void Reducer::end_join() {
  if (!sync_.is_open()) return;
  failed();
  optimizer_->count_sync();
}

void Reducer::accept_totals() {
  was_uneven_ = has_led_ = is_behind_ = false;
  std::vector<Parameter*> all;
  for (const Entry& entry : parameters_.entries()) all.push_back(entry.parameter.get());
  note_totals(all, 0);
}

Progress Reducer::progress() const {
  if (state_ == State::kIdle || state_ == State::kStepped) return {};
  if (state_ != State::kFinal && state_ != State::kAccumulating)
    return {accumulation_.passes, true};
  if (marks_.are_dropped()) return {};
  return state_ == State::kFinal ? Progress{0, true, true} : Progress{accumulation_.passes, true};
}

void Reducer::resume(const Progress& progress) {
  refresh();
  end_step();
  if (!sync_.is_open()) state_ = State::kIdle;
  accumulation_.growth = 1;
  if (progress.are_totals) {
    accept_totals();
  } else if (progress.is_pending) {
    add_pass();
  }
  accumulation_.restore(progress.passes);
}

// Syncs

Sync& Reducer::open_sync() {
  if (!sync_.is_open()) sync_.open(parameters_.plan(*optimizer_));
  return sync_;
}

void Reducer::vote_after_backward() {
  state_ = State::kBackward;  // so that fail_pass() can end the sync, if a bucket is refused
  open_sync().send_rest();
  sync_.vote({.ended_backward = 1});
  state_ = State::kReducing;
}

Defer Reducer::patience() const {
  // Every member is in the sync by then, so the buckets will arrive.
  if (sync_.stage() == Stage::kBuckets || call_ == Call::kNextPass) return Defer::kNever;
  if (call_ != Call::kSynchronize && call_ != Call::kStep) return Defer::kWhenAllBlocked;
  return has_stepped_ && !is_part_way_ ? Defer::kNever : Defer::kAsLastResort;
}

void Reducer::arrived() {
  if (state_ == State::kConfirming && sync_.has_just_missed_a_member()) add_to_totals(nullptr);
  sync_.advance();
  if (sync_.is_open()) return;
  const Call call = std::exchange(call_, Call::kNone);
  end_sync();
  const Outcome& outcome = sync_.outcome();
  if (call == Call::kMidPass) state_ = State::kBackward;
  if (outcome.is_uneven() && (call == Call::kMidPass || call == Call::kEndOfPass)) {
    *uneven_pass_ = reduced_in_;
  }
  if (outcome.has_reduced) {
    was_uneven_ = outcome.is_uneven();
    has_led_ = was_uneven_ && call != Call::kStep;
    is_behind_ = outcome.has_withheld;
    if (call == Call::kStep) reduced_in_.reset();
  }
  if (call != Call::kStep) return;
  if (outcome.are_all_stepping()) return conclude_step(outcome);
  if (std::exchange(is_part_way_, false) && optimizer_->has_loss_scaler()) {
    throw CollectiveError(messages::kScalerSkippedStep);
  }
  vote_from_step();
}

void Reducer::conclude_step(const Outcome& outcome) {
  const StepStatus& all = outcome.status;
  has_stepped_ = true;
  // The *leader* is the member whose gradients all must take. None is needed if a reduction has
  // just run, since the totals then include the leader's changes.
  std::int32_t leader = outcome.has_reduced ? 0 : all.leads;
  if (leader == 0 && all.is_behind != 0) {
    if (all.is_not_behind == 0) throw CollectiveError(messages::kLeaderHasJoined);
    leader = all.is_not_behind;
  }
  if (leader != 0) checks_.leader = member_.group_size - static_cast<std::size_t>(leader);
  checks_.has_reduced = outcome.has_reduced;
  checks_.changed_totals = all.changed_totals != 0 && !outcome.has_reduced && leader == 0;
  checks_.changed_unreduced = all.changed_unreduced != 0;
  checks_.rates_differ = all.rates.differs();
  checks_.batches_differ = all.batch.differs();
}

void Reducer::end_sync() {
  const Outcome& outcome = sync_.outcome();
  overlap_.end();
  follows_unreduced_ = false;
  // A checkpoint may have been restored between a failed pass and the end of its sync. The restored
  // state is then kept.
  if (state_ == State::kConfirming) {
    state_ = State::kFinal;
  } else if (state_ != State::kFinal && state_ != State::kAccumulating) {
    state_ = State::kIdle;
  }
  optimizer_->count_sync();
  const StepStatus& all = outcome.status;
  has_run_backward_ |= (all.ended_backward | all.joining | all.has_run_backward) != 0;
  const bool is_out_of_step =
      outcome.has_reduced && ((dropped_totals_ && outcome.some_withheld) ||
                              (dropped_unreduced_ && outcome.status.joining != 0));
  dropped_totals_ = dropped_unreduced_ = false;
  if (is_out_of_step) throw CollectiveError(messages::kNotInTheSameStep);
  if (outcome.has_reduced) note_totals(sync_.plan().parameters, outcome.lost_share);
}

void Reducer::note_totals(std::span<Parameter* const> parameters, double lost_share) {
  if (std::exchange(missed_a_total_, false) && lost_share != 0) {
    throw CollectiveError(messages::kShareIsLost);
  }
  if (lost_share != 0) activate_carry();
  carry_.after_sync(parameters, lost_share);
  marks_.take(parameters_.entries());
  state_ = State::kFinal;
}

void Reducer::deferred() {
  const Call call = std::exchange(call_, Call::kNone);
  const std::span<const Entry> entries = parameters_.entries();
  if (call == Call::kJoin) {
    const auto is_sparse = [](const Entry& one) { return one.parameter->form() == Form::kSparse; };
    if (std::none_of(entries.begin(), entries.end(), is_sparse)) return;
    throw CollectiveError(messages::kSparseBeforeJoin);
  }
  if (call == Call::kSynchronize || call == Call::kStep) {
    if (is_part_way_ && optimizer_->has_loss_scaler()) {
      throw CollectiveError(messages::kScalerSkippedStep);
    }
    if (has_stepped_) throw CollectiveError(messages::kSteppedPartWay);
    throw CollectiveError(fmt::format(messages::kNoFirstStep, sync_.plan().name, entries.size(),
                                      entries.empty() ? "" : entries.front().label));
  }
  *uneven_pass_ = reduced_in_;
  marks_.take(entries);
  state_ = State::kDeferred;
  if (has_deferred_) return;
  if (optimizer_->has_loss_scaler()) {
    throw CollectiveError(after_deferral(messages::kScalerSeesUnreduced));
  }
  optimizer_->warn(after_deferral(messages::kEndsInStep));
  has_deferred_ = true;
}

void Reducer::failed() {
  sync_.close();
  overlap_.end();
  call_ = Call::kNone;
  was_uneven_ = has_led_ = is_behind_ = false;
  state_ = State::kIdle;
}

}  // namespace roundel::reducer
