// A sync: one reduction of all of an optimizer's gradients.
//
// Every member casts one vote, from the end of its backward pass, from step() or before join(). The
// buckets follow if any member has gradients that are not reduced yet, though a member in backward
// sends its buckets ahead. A member starts a sync only when its last has ended, so syncs pair up
// by number, while their operations keep the same names.
#pragma once

#include "runtime/base/placement.hpp"
#include "runtime/reducer/carry.hpp"
#include "runtime/reducer/ports.hpp"

namespace roundel::reducer {

/// How far a sync has got. From kVote to kExtras, that is what it waits for.
enum class Stage : std::uint8_t {
  kClosed,    // there is no sync
  kSending,   // buckets may have left, but not the vote
  kVote,      // the merged vote
  kBuckets,   // every bucket
  kWithheld,  // the count of members that sent zeros for their totals
  kExtras,    // see Network::send_extras()
};

/// What a sync that has ended has found.
struct Outcome {
  StepStatus status;  // of all members
  bool has_reduced = false;
  bool some_withheld = false;
  bool has_withheld = false;  // this member has
  double lost_share = 0;      // see Carry

  [[nodiscard]] bool are_all_stepping() const {
    return status.failed == 0 && status.ended_backward == 0;
  }
  /// Whether some members came from a backward pass, and others from step().
  [[nodiscard]] bool is_uneven() const {
    return status.ended_backward != 0 && status.stepping != 0;
  }
};

/// One member's side of its syncs, one after another. Reducer's threading rule applies.
class Sync {
 public:
  Sync(Member member, ReduceOp op, const Carry& carry, Network& network)
      : member_(member), op_(op), carry_(&carry), network_(&network) {}

  [[nodiscard]] Stage stage() const { return stage_; }
  [[nodiscard]] bool is_open() const { return stage_ != Stage::kClosed; }
  [[nodiscard]] bool has_voted() const { return stage_ > Stage::kSending; }
  [[nodiscard]] bool has_sent(const Parameter& parameter) const;
  /// Whether the vote has just arrived, and some member had joined.
  [[nodiscard]] bool has_just_missed_a_member() const {
    return stage_ == Stage::kVote && network_->joined().members != 0;
  }
  /// These two are of the sync that is open, or else of the last.
  [[nodiscard]] const Plan& plan() const { return *plan_; }
  [[nodiscard]] const Outcome& outcome() const { return outcome_; }

  void open(const std::shared_ptr<const Plan>& plan);
  /// Sends a bucket while the backward pass goes on.
  void send_early(std::size_t bucket) { send(bucket, true); }
  /// Sends the buckets that have not left yet.
  void send_rest();
  void vote(const StepStatus& status);
  /// Votes that the backward pass has raised. Buckets cannot be called back, so this also frees the
  /// program's gradients from them, and sends zeros for the rest.
  void vote_failed();
  /// Goes on once what stage() names has arrived. Throws CollectiveError if the votes show that the
  /// gradients cannot be right.
  void advance();
  void close() {
    stage_ = Stage::kClosed;
    network_->end_sync();
  }

 private:
  void send(std::size_t bucket, bool computes_next);
  void send_zeros_for_rest();
  void read_vote();
  void end_buckets();
  void send_extras(Withheld withheld);
  void end_reduction();

  Member member_;
  ReduceOp op_;
  const Carry* carry_;
  Network* network_;
  Stage stage_ = Stage::kClosed;
  std::shared_ptr<const Plan> plan_;
  std::vector<bool> is_sent_;  // by bucket
  Vote own_;
  Outcome outcome_;
};

}  // namespace roundel::reducer
