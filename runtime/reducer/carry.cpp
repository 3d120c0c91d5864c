#include "runtime/reducer/carry.hpp"

namespace roundel::reducer {
namespace {

using Holds = CarryNote::Holds;

bool holds_total(const CarryNote& note) {
  return note.holds == Holds::kTotal || note.holds == Holds::kCopiedTotal;
}

/// Whether the gradient is still the total, and not something that was written over it.
bool is_intact(const CarryNote& note, const Stamp& now) {
  return now.identity == note.identity && note.version_at_step.value_or(now.version) == now.version;
}

/// Enters a state that has no copy.
void drop_copy(Parameter& parameter, Holds next) {
  const Holds last = parameter.carry.holds;
  if (last == Holds::kCopiedTotal || last == Holds::kTotalAndOwn) parameter.drop_copy();
  parameter.carry.holds = next;
}

}  // namespace

double Carry::lost_share(const Withheld& withheld) const {
  if (op_ == ReduceOp::kSum) return withheld.first_member;
  return op_ == ReduceOp::kAverage ? withheld.members / static_cast<double>(group_size_) : 0;
}

void Carry::before_accumulation(Parameter& parameter) const {
  if (!is_active_) return;
  CarryNote& note = parameter.carry;
  const Stamp now = parameter.stamp();
  if (!holds_total(note)) {
    if (now.identity == 0) drop_copy(parameter, Holds::kOwn);
    return;
  }
  drop_copy(parameter, Holds::kTotal);
  // What the program wrote over a total on every member must be taken out too. It is only copied
  // for now, since a framework also announces passes that accumulate nothing.
  if (takes_out_ ? now.identity == note.identity : is_intact(note, now)) {
    parameter.keep_copy();
    note.holds = Holds::kCopiedTotal;
  }
}

void Carry::after_accumulation(Parameter& parameter) const {
  CarryNote& note = parameter.carry;
  if (!is_active_ || !holds_total(note)) return;
  if (note.holds == Holds::kTotal || parameter.form() == Form::kAbsent) {
    return drop_copy(parameter, Holds::kOwn);
  }
  note.holds = Holds::kTotalAndOwn;
  if (takes_out_) parameter.add_copy(-1);
}

void Carry::before_sending(Parameter& parameter) const {
  if (!is_active_) return;
  CarryNote& note = parameter.carry;
  const Stamp now = parameter.stamp();
  if (now.identity != 0 && !holds_total(note)) return;
  drop_copy(parameter, Holds::kOwn);
  if (now.identity == 0 || !is_intact(note, now)) return;
  parameter.keep_copy();
  note.holds = Holds::kTotalAndOwn;
  if (takes_out_) parameter.set_to_zero();
}

void Carry::after_sync(std::span<Parameter* const> parameters, double lost_share) const {
  if (!is_active_) return;
  for (Parameter* parameter : parameters) {
    const std::uint64_t identity = parameter->stamp().identity;
    if (identity != 0 && lost_share != 0 && parameter->carry.holds == Holds::kTotalAndOwn) {
      parameter->add_copy(lost_share);
    }
    drop_copy(*parameter, Holds::kOwn);
    if (identity != 0) parameter->carry = {Holds::kTotal, identity};
  }
}

void Carry::after_step(Parameter& parameter, bool may_keep) const {
  if (!is_active_ || !holds_total(parameter.carry)) return;
  // A program that may not keep totals is assumed to overwrite them. With op=Sum that is not
  // assumed, since a kept total would be multiplied.
  if (!may_keep && op_ != ReduceOp::kSum) return drop_copy(parameter, Holds::kOwn);
  const Stamp now = parameter.stamp();
  if (now.identity != 0) parameter.carry.version_at_step = now.version;
}

}  // namespace roundel::reducer
