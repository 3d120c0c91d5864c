#include "runtime/reducer/sync.hpp"

namespace roundel::reducer {

bool Sync::has_sent(const Parameter& parameter) const {
  if (!is_open() || parameter.index >= plan_->bucket_of.size()) return false;
  const std::size_t bucket = plan_->bucket_of[parameter.index];
  return bucket != Plan::kNoBucket && is_sent_[bucket];
}

void Sync::open(const std::shared_ptr<const Plan>& plan) {
  if (plan_ != plan) plan_ = plan;
  is_sent_.assign(plan_->buckets.size(), false);
  outcome_ = {};
  stage_ = Stage::kSending;
}

void Sync::send(std::size_t bucket, bool computes_next) {
  if (is_sent_[bucket]) return;
  for (const Entry& entry : plan_->buckets[bucket]) carry_->before_sending(*entry.parameter);
  network_->send_bucket(plan_, bucket, Contents::kGradients, computes_next);
  is_sent_[bucket] = true;
}

void Sync::send_rest() {
  for (std::size_t bucket = 0; bucket < is_sent_.size(); ++bucket) send(bucket, false);
}

void Sync::send_zeros_for_rest() {
  for (std::size_t bucket = 0; bucket < is_sent_.size(); ++bucket) {
    if (!is_sent_[bucket]) network_->send_bucket(plan_, bucket, Contents::kZeros, true);
    is_sent_[bucket] = true;
  }
}

void Sync::vote(const StepStatus& status) {
  own_.status = status;
  own_.forms.clear();
  for (Parameter* parameter : plan_->parameters) own_.forms.push_back(Forms::of(parameter->form()));
  network_->send_vote(plan_, own_);
  stage_ = Stage::kVote;
}

void Sync::vote_failed() {
  for (std::size_t bucket = 0; bucket < is_sent_.size(); ++bucket) {
    if (!is_sent_[bucket]) continue;
    for (const Entry& entry : plan_->buckets[bucket]) entry.parameter->abandon();
  }
  vote({.failed = 1});
  // The zeros are sent at once, because the program may next call a collective that the other
  // members cannot reach until these buckets are complete.
  try {
    send_zeros_for_rest();
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch)
    // It is the error that has just ended the pass, and read_vote() will meet it again.
  }
}

void Sync::advance() {
  switch (stage_) {
    case Stage::kVote: return read_vote();
    case Stage::kBuckets: return end_buckets();
    case Stage::kWithheld: return send_extras(network_->merged_withheld());
    default: return end_reduction();
  }
}

void Sync::read_vote() {
  const StepStatus& all = outcome_.status = network_->merged_vote().status;
  stage_ = Stage::kBuckets;
  if (all.failed != 0) return send_zeros_for_rest();
  if ((all.ended_backward | all.has_unreduced | all.replaced_totals | all.joining) == 0) {
    return close();
  }
  if (all.replaced_totals != 0 && op_ == ReduceOp::kSum) {
    throw CollectiveError(
        "a .grad was replaced between backward() and step(), and with op=Sum Roundel cannot tell "
        "whether the new one has been summed over the ranks already. If it has, call step() inside "
        "optimizer.skip_synchronize(). Otherwise change gradients in place, or use op=Average");
  }
  const auto withholds = [&all](const StepStatus& status) {
    return status.is_behind != 0 || (status.withholds != 0 && all.ended_backward != 0);
  };
  outcome_.some_withheld = withholds(all);
  outcome_.has_withheld = withholds(own_.status);
  if (outcome_.has_withheld) {
    for (Parameter* parameter : plan_->parameters) parameter->set_to_zero();
  }
  send_rest();
}

void Sync::end_buckets() {
  const StepStatus& all = outcome_.status;
  if (all.failed != 0 && all.ended_backward != 0) {
    throw CollectiveError(
        "backward() raised on some ranks after part of their gradients had been sent, and finished "
        "on others, whose gradients are now wrong; clear the gradients and repeat or skip this "
        "step on every rank");
  }
  if (all.failed != 0) return close();
  if (!outcome_.some_withheld) return send_extras({});
  const std::int32_t own = flag(outcome_.has_withheld);
  network_->send_withheld(*plan_, {own, member_.group_rank == 0 ? own : 0});
  stage_ = Stage::kWithheld;
}

void Sync::send_extras(Withheld withheld) {
  const Withheld joined = network_->joined();
  outcome_.lost_share = carry_->lost_share(
      {withheld.members + joined.members, withheld.first_member + joined.first_member});
  const std::vector<Forms>& forms = network_->merged_vote().forms;
  std::vector<Parameter*> sparse;
  for (std::size_t index = 0; index < forms.size(); ++index) {
    Parameter* parameter = plan_->parameters[index];
    if (forms[index].sparse || (forms[index].dense && parameter->is_sparse)) {
      sparse.push_back(parameter);
    }
  }
  stage_ = Stage::kExtras;
  if (!network_->send_extras(sparse)) end_reduction();
}

void Sync::end_reduction() {
  const std::vector<Forms>& forms = network_->merged_vote().forms;
  for (std::size_t index = 0; index < forms.size(); ++index) {
    if (forms[index].dense && !own_.forms[index].dense) {
      plan_->parameters[index]->adopt_stand_in();
    }
  }
  outcome_.has_reduced = true;
  close();
}

}  // namespace roundel::reducer
