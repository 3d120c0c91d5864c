// Keeps an already-reduced gradient, called a *total*, from being counted twice when it is reduced
// again.
//
// A program may call backward() or step() again without clearing its gradients. Every member then
// starts from the same total. Averaging leaves that total unchanged, except that some members send
// zeros: those that have joined, and those that wait in step() and may have clipped their
// gradients. Their share of the total is added back afterwards, from a copy. Summing would multiply
// the total by the number of members. So all members but the first subtract it before they send,
// and add it back if the first one sent zeros.
#pragma once

#include <span>

#include "roundel/types.hpp"
#include "runtime/reducer/parameter.hpp"
#include "runtime/reducer/vote.hpp"

namespace roundel::reducer {

/// Does that bookkeeping on one member. It costs a copy of each total that a pass adds to, so it
/// does nothing until it is activated. Reducer's threading rule applies.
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
  /// Call it before a gradient is sent. It handles a total that no backward pass has added to.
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
