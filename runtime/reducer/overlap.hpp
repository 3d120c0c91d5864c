// Finds the moment in a backward pass at which each bucket can be sent, so that its reduction
// overlaps the rest of the pass.
#pragma once

#include <utility>

#include "runtime/reducer/plan.hpp"

namespace roundel::reducer {

/// Follows one backward pass over a plan that has several buckets. One thread at a time.
///
/// A gradient counts as ready one accumulation late. By then the program's own hooks are done with
/// it, and the framework has let go of what it was made from.
class Overlap {
 public:
  [[nodiscard]] bool is_on() const { return plan_ != nullptr; }

  /// Starts a pass. It stays off for a plan with one bucket, which is sent only when the pass ends.
  void begin(const std::shared_ptr<const Plan>& plan) {
    end();
    if (plan->buckets.size() < 2) return;
    plan_ = plan;
    is_ready_.assign(plan->bucket_of.size(), false);
    missing_.clear();
    for (const std::vector<Entry>& bucket : plan->buckets) missing_.push_back(bucket.size());
  }
  void end() {
    plan_.reset();
    last_ = nullptr;
  }

  /// Notes the next accumulation, or with null the end of the pass. `is_new` is whether it has made
  /// the gradient, and not added to it. Returns a bucket that is complete now, if any.
  std::optional<std::size_t> advance(Parameter* next, bool is_new) {
    if (!is_on() || next == last_) return std::nullopt;
    if (next != nullptr && plan_->bucket_of[next->index] == Plan::kNoBucket) next = nullptr;
    Parameter* const ready = std::exchange(last_, next);
    const bool was_new = std::exchange(last_is_new_, is_new);
    if (ready == nullptr) return std::nullopt;
    if (was_new) ready->unshare();
    if (is_ready_[ready->index]) return std::nullopt;
    is_ready_[ready->index] = true;
    const std::size_t bucket = plan_->bucket_of[ready->index];
    return --missing_[bucket] == 0 ? std::optional(bucket) : std::nullopt;
  }

 private:
  std::shared_ptr<const Plan> plan_;
  std::vector<bool> is_ready_;  // by the parameter's index
  Indices missing_;             // how many of each bucket's gradients are not ready
  Parameter* last_ = nullptr;
  bool last_is_new_ = false;
};

}  // namespace roundel::reducer
