#include "runtime/reducer/parameter_list.hpp"

#include <algorithm>

namespace roundel::reducer {

const std::shared_ptr<const Plan>& ParameterList::plan(Optimizer& optimizer) {
  if (plan_) return plan_;
  Indices reduced;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    if (entry.parameter->owner != owner_) continue;
    if (entry.is_trainable || std::binary_search(owed_.begin(), owed_.end(), entry.parameter)) {
      reduced.push_back(index);
    }
  }
  plan_ = std::make_shared<const Plan>(optimizer.name(), entries_, reduced, bucket_size_, groups_);
  return plan_;
}

void ParameterList::assign(std::vector<Entry> entries, Groups groups, std::size_t bucket_size) {
  release();
  entries_ = std::move(entries);
  groups_ = std::move(groups);
  bucket_size_ = bucket_size;
  std::size_t bytes = 0;
  for (const Entry& entry : entries_) bytes += entry.bytes;
  // Then a bucket may leave during a pass, and must not be added to while it is in flight.
  if (bytes >= bucket_size_ || groups_.count != 0 || !groups_.lists.empty()) {
    announce_accumulations();
  }
}

void ParameterList::claim(void (*on_loss)(Reducer&)) {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    Parameter& parameter = *entries_[index].parameter;
    if (parameter.owner != nullptr && parameter.owner != owner_) on_loss(*parameter.owner);
    parameter.owner = owner_;
    parameter.index = index;
  }
  has_lost_ = false;
  plan_.reset();
}

void ParameterList::lose_one() {
  has_lost_ = true;
  plan_.reset();
}

void ParameterList::owe_plan() {
  if (!plan_) return;
  owed_.clear();
  for (const std::vector<Entry>& bucket : plan_->buckets) {
    for (const Entry& entry : bucket) owed_.push_back(entry.parameter);
  }
  std::sort(owed_.begin(), owed_.end());
}

void ParameterList::settle_debts() {
  if (owed_.empty()) return;
  owed_.clear();
  plan_.reset();
}

void ParameterList::announce_accumulations() const {
  for (const Entry& entry : entries_) entry.parameter->announce_accumulations();
}

void ParameterList::release() {
  for (const Entry& entry : entries_) {
    if (entry.parameter->owner == owner_) entry.parameter->owner = nullptr;
  }
}

}  // namespace roundel::reducer
