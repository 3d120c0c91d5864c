// Makes a gradient that is a total already count once, when it is reduced again.
//
// A program may call backward again, or step again, without clearing its gradients. Every member
// then starts from the same total. An average leaves that total as it is, except for the share of
// members that send zeros: those that have joined, and those that wait in step() and may have
// clipped theirs. That share is put back afterwards, from a copy. A sum would multiply the total,
// so all members but the first take it out before they send, and put it back if the first sent
// zeros.
#pragma once

#include <span>

#include "roundel/types.hpp"
#include "runtime/reducer/parameter.hpp"
#include "runtime/reducer/vote.hpp"

namespace roundel::reducer {

/// One member's side of that. It costs a copy of each total that is added to, so it does nothing
/// until it is active. Reducer's threading rule applies.
class Carry {
 public:
  Carry(ReduceOp op, std::size_t group_rank, std::size_t group_size)
      : op_(op),
        group_size_(group_size),
        takes_out_(op == ReduceOp::kSum && group_rank != 0),
        is_active_(takes_out_) {}

  [[nodiscard]] bool is_active() const { return is_active_; }
  /// From now on, every parameter must announce its accumulations.
  void activate() { is_active_ = true; }
  /// Whether a member can send zeros for its totals, and have its share put back by the others.
  [[nodiscard]] bool allows_withholding() const {
    return op_ == ReduceOp::kAverage || op_ == ReduceOp::kSum;
  }
  /// How much of an earlier total a reduction lacks, if these members have sent zeros.
  [[nodiscard]] double lost_share(const Withheld& withheld) const;

  void before_accumulation(Parameter& parameter) const;
  void after_accumulation(Parameter& parameter) const;
  /// For a gradient that may not have been touched by a pass since its total was made.
  void before_sending(Parameter& parameter) const;
  /// Puts the lost share back, and notes that the gradients are totals.
  void after_sync(std::span<Parameter* const> parameters, double lost_share) const;
  /// `may_keep` is whether the program may keep the total for its next step.
  void after_step(Parameter& parameter, bool may_keep) const;

 private:
  ReduceOp op_;
  std::size_t group_size_;
  bool takes_out_;
  bool is_active_;
};

}  // namespace roundel::reducer
