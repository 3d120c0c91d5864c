#include "runtime/api/gradient_exchange.hpp"

#include <fmt/format.h>

namespace roundel {
namespace {

using reducer::Stage;

/// An operand that is `count` plain structs, each taken as a row of integers.
template <typename Struct>
Operand integers_of(Struct* structs, std::size_t count, DType dtype, std::string label) {
  const auto fields = static_cast<std::int64_t>(sizeof(Struct) / size_of(dtype));
  return {{structs, dtype, {static_cast<std::int64_t>(count), fields}, {fields, 1}},
          {},
          std::move(label)};
}

Request small_allreduce(std::string name, int process_set, ReduceOp op) {
  Request request;
  request.kind = Kind::kAllreduce;
  request.name = std::move(name);
  request.process_set = process_set;
  request.op = op;
  return request;
}

}  // namespace

PreparedOperation prepare_vote(Runtime& runtime, const std::string& optimizer, int process_set,
                               const std::shared_ptr<reducer::Vote>& vote) {
  Request request = small_allreduce(optimizer + ".status", process_set, ReduceOp::kMax);
  request.operands = {integers_of(&vote->status, 1, DType::kInt32, "the step's status"),
                      integers_of(vote->forms.data(), vote->forms.size(), DType::kUInt8,
                                  "two flags for each trainable parameter")};
  return runtime.prepare(std::move(request), vote);
}

void GradientExchange::drive(reducer::Reducer& reducer) {
  while (reducer.awaited() != Stage::kClosed) {
    bool has_arrived = false;
    try {
      has_arrived = wait_for(reducer.awaited(), reducer.patience());
      if (has_arrived) reducer.arrived();
    } catch (const CollectiveError&) {
      reducer.failed();
      throw;
    } catch (...) {
      has_arrived ? reducer.failed() : reducer.interrupted();
      throw;
    }
    if (!has_arrived) reducer.deferred();
  }
}

bool GradientExchange::wait_for(Stage stage, Defer defer) {
  if (stage == Stage::kExtras) return wait_for_extras(defer);
  if (stage == Stage::kBuckets) {
    wait_for_buckets();
    return true;
  }
  if (!wait(small_work_, defer)) return false;
  const Work arrived = std::exchange(small_work_, {});
  if (stage == Stage::kVote) {
    joined_ranks_ = arrived.operation->absent;
    has_first_joined_ = joined_ranks_.contains(arrived.worker->ranks().front());
  }
  return true;
}

reducer::Withheld GradientExchange::joined() const {
  return {static_cast<std::int32_t>(joined_ranks_.size()), reducer::flag(has_first_joined_)};
}

void GradientExchange::follow(const std::shared_ptr<const reducer::Plan>& plan) {
  if (plan_ == plan) return;
  plan_ = plan;
  buckets_.assign(plan->buckets.size(), {});
  prepared_vote_ = {};
}

Work GradientExchange::start_bucket(const std::shared_ptr<const reducer::Plan>& plan,
                                    std::size_t index, std::span<const Operand> tensors,
                                    bool computes_next, gpu::StreamHandle stream) {
  follow(plan);
  PreparedOperation& bucket = buckets_[index];
  bool fits = bucket.is_open() && bucket.is_idle();
  for (std::size_t at = 0; fits && at < tensors.size(); ++at) {
    fits = bucket.rebind(at, tensors[at].input, tensors[at].device);
  }
  const std::shared_ptr<Runtime> runtime = runtime_();
  if (!fits) {
    Request request = model_;
    request.name = fmt::format("{}.bucket{}", plan->name, index);
    request.operands.assign(tensors.begin(), tensors.end());
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      request.operands[at].label = plan->buckets[index][at].label;
    }
    bucket = runtime->prepare(std::move(request));
  }
  return runtime->start(bucket, computes_next ? Then::kCompute : Then::kWait, stream);
}

void GradientExchange::send_vote(const std::shared_ptr<const reducer::Plan>& plan,
                                 const reducer::Vote& vote) {
  follow(plan);
  const std::shared_ptr<Runtime> runtime = runtime_();
  if (prepared_vote_.is_open() && prepared_vote_.is_idle()) {
    vote_->status = vote.status;
    std::copy(vote.forms.begin(), vote.forms.end(), vote_->forms.begin());
  } else {
    auto next = std::make_shared<reducer::Vote>(vote);
    prepared_vote_ = prepare_vote(*runtime, plan->name, model_.process_set, next);
    vote_ = std::move(next);
  }
  small_work_ = runtime->start(prepared_vote_, Then::kWait);
}

void GradientExchange::send_withheld(const reducer::Plan& plan, const reducer::Withheld& withheld) {
  withheld_ = std::make_shared<reducer::Withheld>(withheld);
  Request request = small_allreduce(plan.name + ".withheld", model_.process_set, ReduceOp::kSum);
  request.operands = {integers_of(withheld_.get(), 1, DType::kInt32, {})};
  const std::shared_ptr<Runtime> runtime = runtime_();
  PreparedOperation count = runtime->prepare(std::move(request), withheld_);
  small_work_ = runtime->start(count, Then::kWait);
}

}  // namespace roundel
