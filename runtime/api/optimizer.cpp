// The compiled part of roundel/optimizer.hpp: a Reducer over buffers that the program lends.
#include "roundel/optimizer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "runtime/api/gradient_exchange.hpp"
#include "runtime/api/instance.hpp"
#include "runtime/api/public_calls.hpp"
#include "runtime/submission/overlap.hpp"

namespace roundel {
namespace {

/// A gradient in a buffer that the program owns. It is computed afresh in every step, and nothing
/// is added to it once it has been marked. So the reducer never needs to copy or move it.
class LentGradient final : public reducer::Parameter {
 public:
  reducer::Form form() override {
    return is_present ? reducer::Form::kDense : reducer::Form::kAbsent;
  }
  reducer::Stamp stamp() override { return {is_present ? step : 0}; }
  void adopt_stand_in() override { is_present = true; }  // the stand-in was this very buffer

  void announce_accumulations() override {}
  void unshare() override {}
  void abandon() override { unneeded(); }
  void set_to_zero() override { unneeded(); }
  bool is_zero() override { unneeded(); }
  void keep_copy() override { unneeded(); }
  void add_copy(double /*factor*/) override { unneeded(); }
  void drop_copy() override { unneeded(); }

  TensorView view;  // as of its marking, or else of finish_step()
  bool is_present = false;
  std::uint64_t step = 1;

 private:
  [[noreturn]] static void unneeded() {
    throw CollectiveError(
        "the ranks are not in the same step of this DistributedOptimizer; call finish_step() "
        "equally often on every rank, or join() on a rank that runs out of data");
  }
};

TensorView checked_gradient(const Parameter& parameter) {
  const TensorView weights = parameter.weights();
  TensorView gradient = parameter.gradient();
  if (gradient.shape != weights.shape) {
    throw UsageError(fmt::format("'{}' has weights of shape [{}], but a gradient of shape [{}]",
                                 parameter.name, fmt::join(weights.shape, ", "),
                                 fmt::join(gradient.shape, ", ")));
  }
  if (!is_dense(gradient)) {
    throw UsageError(
        fmt::format("the gradient of '{}' has gaps in memory (it may be a block of a larger "
                    "matrix); store it in a contiguous matrix of its own",
                    parameter.name));
  }
  return gradient;
}

/// Checks the optimizer's arguments, and returns the template of its buckets: a request with no
/// tensors, whose name identifies the optimizer across ranks.
Request model_for(const std::vector<Parameter>& parameters, const Options& options) {
  if (parameters.empty()) throw UsageError("a DistributedOptimizer needs at least one parameter");
  if (options.op == ReduceOp::kAdasum || options.op == ReduceOp::kProduct) {
    throw UsageError("a DistributedOptimizer's op must be Average, Sum, Min or Max");
  }
  Request model = request_for(Kind::kAllreduce, {}, options);
  if (model.name.empty()) model.name = "DistributedOptimizer." + parameters.front().name;
  return model;
}

/// Reserves a name in a process set for as long as an optimizer lives. Two optimizers of one name
/// would mix their gradients, if the ranks stepped them in different orders.
class NameInUse {
 public:
  explicit NameInUse(const Request& model) : key_(model.process_set, model.name) {
    const std::lock_guard lock(mutex);
    if (keys().insert(key_).second) return;
    throw UsageError(fmt::format(
        "another DistributedOptimizer is called '{}' already; destroy that one first, or give each "
        "its own Options::name",
        model.name));
  }
  NameInUse(const NameInUse&) = delete;
  NameInUse& operator=(const NameInUse&) = delete;
  ~NameInUse() {
    const std::lock_guard lock(mutex);
    keys().erase(key_);
  }

 private:
  using Key = std::pair<int, std::string>;

  // An optimizer may outlive shutdown() and even main(), so this is never destroyed.
  static std::set<Key>& keys() {
    static auto* const all = new std::set<Key>;
    return *all;
  }
  static inline std::mutex mutex;

  Key key_;
};

/// The reducer's view of a C++ optimizer. Its parameters never change, and every backward pass ends
/// with a reduction, so most of the methods have nothing to do.
class FixedOptimizer final : public reducer::Optimizer {
 public:
  explicit FixedOptimizer(std::string name) : name_(std::move(name)) {}

  std::string name() override { return name_; }
  void refresh() override {}
  void count_sync() override {}
  std::int64_t pass_number() override { return 0; }
  bool has_loss_scaler() override { return false; }
  void warn(const std::string& message) override {
    instance::get()->log().write(Log::Level::kWarning, message);
  }
  void measure() override {}
  double growth(const reducer::Parameter* /*ignored*/) override { return 1; }

 private:
  std::string name_;
};

}  // namespace

class DistributedOptimizer::Implementation final : public GradientExchange {
 public:
  Implementation(std::vector<Parameter> parameters, Options options, const Request& model)
      : GradientExchange(instance::usable, model),
        parameters_(std::move(parameters)),
        options_(std::move(options)),
        name_(model),
        optimizer_(model.name),
        reducer_(instance::usable()->member_of(model.process_set), model.op, *this, optimizer_,
                 uneven_pass_) {
    std::vector<reducer::Entry> entries;
    Request buffers = request_for(Kind::kAllreduce, {}, options_);
    for (const Parameter& parameter : parameters_) {
      buffers.operands.push_back({parameter.weights(), {}, parameter.name});
      buffers.operands.push_back({parameter.gradient(), {}, parameter.name + " (gradient)"});
      gradients_.push_back(std::make_shared<LentGradient>());
      entries.push_back({gradients_.back(), parameter.name, bytes_of(parameter.weights()), true,
                         options_.gpu.has_value()});
    }
    // Each bucket is checked as it leaves, but that would miss two buffers in different ones.
    if (const std::string overlap = overlap_in(buffers); !overlap.empty())
      throw UsageError(overlap);
    reducer_.set_parameters(std::move(entries), {}, instance::get()->settings().bucket_size);
  }
  Implementation(const Implementation&) = delete;
  Implementation& operator=(const Implementation&) = delete;
  ~Implementation() override {
    for (const Work& work : sent_) wait_quietly(work);
  }

  void broadcast_parameters(int root) {
    refuse_in_step("broadcast_parameters()");
    Request request = request_for(Kind::kBroadcast, {}, options_);
    request.name = optimizer_.name() + ".weights";
    request.root = root;
    for (const Parameter& parameter : parameters_) {
      Operand& operand = request.operands.emplace_back();
      operand.input = parameter.weights();
      operand.label = parameter.name;
      operand.device = device_of(options_);
    }
    wait_in_order(instance::usable()->submit(std::move(request), Then::kWait));
    has_broadcast_ = true;
  }

  void mark_ready(std::size_t index) {
    LentGradient& gradient = gradient_at(index);
    TensorView view = checked_gradient(parameters_[index]);
    const bool is_first = begin_step();
    if (std::exchange(gradient.is_present, true)) {
      throw UsageError(
          fmt::format("the gradient of '{}' has been marked ready already in this "
                      "step; to accumulate, mark it only after the last batch",
                      parameters_[index].name));
    }
    gradient.view = std::move(view);
    if (is_first) reducer_.enter_pass(gradient);
    reducer_.after_accumulation(gradient);
  }

  void finish_step() {
    begin_step();
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      LentGradient& gradient = *gradients_[index];
      TensorView view = checked_gradient(parameters_[index]);
      if (gradient.is_present && view.data != gradient.view.data) {
        throw UsageError(
            fmt::format("the gradient of '{}' was assigned to after it was marked ready, so its "
                        "old memory may have been sent already. This optimizer cannot be used any "
                        "more; leave a gradient untouched between mark_ready() and finish_step()",
                        parameters_[index].name));
      }
      gradient.view = std::move(view);
    }
    is_in_step_ = false;
    reducer_.synchronize();
    drive(reducer_);
    reducer_.begin_step({});
    drive(reducer_);
    reducer_.end_step();
  }

  int join() {
    refuse_in_step("join()");
    Request request = request_for(Kind::kJoin, {}, {.process_set = options_.process_set});
    const Work work = instance::usable()->submit(std::move(request), Then::kWait);
    work.wait();
    broadcast_parameters(work.operation->last_to_join);
    return work.operation->last_to_join;
  }

  [[nodiscard]] LentGradient& gradient_at(std::size_t index) const {
    if (index < gradients_.size()) return *gradients_[index];
    throw UsageError(fmt::format("there is no parameter {}: they go from 0 to {}", index,
                                 gradients_.size() - 1));
  }

 private:
  /// Returns whether the step is new.
  bool begin_step() {
    if (!has_broadcast_) {
      throw UsageError(
          "call broadcast_parameters() on every rank before the first step, so that "
          "all start from the same weights");
    }
    if (std::exchange(is_in_step_, true)) return false;
    for (const Work& work : std::exchange(sent_, {})) wait_quietly(work);  // left by an error
    for (const auto& gradient : gradients_) {
      gradient->is_present = false;
      ++gradient->step;
    }
    return true;
  }

  void refuse_in_step(std::string_view call) const {
    if (!is_in_step_) return;
    throw UsageError(fmt::format("gradients have been marked; call finish_step() before {}", call));
  }

  void clear(const TensorView& buffer) const {
    const std::span bytes(static_cast<std::byte*>(buffer.data), bytes_of(buffer));
    if (!options_.gpu) return std::fill(bytes.begin(), bytes.end(), std::byte{0});
    const gpu::Device device(instance::usable()->binding().api(), options_.gpu->device);
    gpu::Stream(device, stream_of(options_)).clear(bytes);
  }

  void send_bucket(const std::shared_ptr<const reducer::Plan>& plan, std::size_t index,
                   reducer::Contents /*contents*/, bool computes_next) override {
    const std::vector<reducer::Entry>& bucket = plan->buckets[index];
    tensors_.resize(bucket.size());
    for (std::size_t at = 0; at < bucket.size(); ++at) {
      const auto& gradient = static_cast<const LentGradient&>(*bucket[at].parameter);
      if (!gradient.is_present) clear(gradient.view);
      tensors_[at].input = gradient.view;
      tensors_[at].device = device_of(options_);
    }
    sent_.push_back(start_bucket(plan, index, tensors_, computes_next, stream_of(options_)));
  }

  void wait_for_buckets() override {
    for (const Work& work : sent_) wait_in_order(work);
    sent_.clear();
  }

  std::vector<Parameter> parameters_;
  Options options_;
  NameInUse name_;
  FixedOptimizer optimizer_;
  reducer::UnevenPass uneven_pass_;
  reducer::Reducer reducer_;
  std::vector<std::shared_ptr<LentGradient>> gradients_;
  std::vector<Operand> tensors_;  // of the bucket that is being sent
  std::vector<Work> sent_;
  bool has_broadcast_ = false;
  bool is_in_step_ = false;
};

DistributedOptimizer::DistributedOptimizer(std::vector<Parameter> parameters,
                                           const Options& options) {
  const Request model = model_for(parameters, options);
  implementation_ = std::make_unique<Implementation>(std::move(parameters), options, model);
}
DistributedOptimizer::DistributedOptimizer(DistributedOptimizer&& other) noexcept = default;
DistributedOptimizer& DistributedOptimizer::operator=(DistributedOptimizer&& other) noexcept =
    default;
DistributedOptimizer::~DistributedOptimizer() = default;

void DistributedOptimizer::broadcast_parameters(int root) {
  implementation_->broadcast_parameters(root);
}
void DistributedOptimizer::mark_ready(std::size_t index) { implementation_->mark_ready(index); }
void DistributedOptimizer::finish_step() { implementation_->finish_step(); }
bool DistributedOptimizer::has_gradient(std::size_t index) const {
  return implementation_->gradient_at(index).is_present;
}
int DistributedOptimizer::join() { return implementation_->join(); }

}  // namespace roundel
