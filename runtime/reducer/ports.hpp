// The two interfaces through which a Reducer acts on the world. No call of either waits for another
// rank, so a test can drive many Reducers from one thread.
#pragma once

#include "runtime/reducer/plan.hpp"
#include "runtime/reducer/vote.hpp"

namespace roundel::reducer {

/// What goes in a bucket.
enum class Contents : std::uint8_t {
  /// Each dense gradient, reduced in place. For any other a stand-in goes: zeros, or nothing at all
  /// if the parameter is known to be sparse.
  kGradients,
  kZeros,  // only so that the other members' bucket can end
};

/// Starts the operations of a sync. Reducer::awaited() then says which of them to wait for.
class Network {
 public:
  virtual ~Network() = default;

  /// `computes_next` is whether the caller goes on computing, and not straight to a wait.
  virtual void send_bucket(const std::shared_ptr<const Plan>& plan, std::size_t index,
                           Contents contents, bool computes_next) = 0;
  virtual void send_vote(const std::shared_ptr<const Plan>& plan, const Vote& vote) = 0;
  virtual void send_withheld(const Plan& plan, const Withheld& withheld) = 0;
  /// Starts whatever follows the buckets: the `sparse` gradients, and a model's buffers. Returns
  /// false if there is nothing.
  virtual bool send_extras(std::span<Parameter* const> sparse) = 0;
  /// Lets go of the sync's tensors. After a failure some operations may still be using them.
  virtual void end_sync() = 0;

  /// The results, each once it has arrived.
  [[nodiscard]] virtual const Vote& merged_vote() const = 0;
  /// The members that had joined, and so cast no vote.
  [[nodiscard]] virtual Withheld joined() const = 0;
  [[nodiscard]] virtual Withheld merged_withheld() const = 0;
};

/// What a Reducer asks of the framework about the optimizer as a whole.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// The same on every member. It is first asked for when the optimizer is first used.
  virtual std::string name() = 0;
  /// Calls Reducer::set_parameters() if the program has added, frozen or unfrozen any.
  virtual void refresh() = 0;
  /// Called after each sync, whatever it has reduced.
  virtual void count_sync() = 0;
  /// The number of the backward pass under way. It is the same for all optimizers.
  virtual std::int64_t pass_number() = 0;
  /// Whether a loss scaler may skip a step, on gradients that it takes for reduced.
  virtual bool has_loss_scaler() = 0;
  virtual void warn(const std::string& message) = 0;

  /// Notes the norm of the gradients, without waiting for a GPU.
  virtual void measure() = 0;
  /// The gradients' norm now, divided by their norm at the last measure(), leaving out `ignored`.
  /// It is 1 if that is not known.
  virtual double growth(const Parameter* ignored) = 0;
};

}  // namespace roundel::reducer
