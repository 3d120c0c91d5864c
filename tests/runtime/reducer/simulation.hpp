// Many Reducers on one thread, over a network that is a table. A gradient is one number.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <random>

#include "runtime/reducer/reducer.hpp"

namespace roundel::test {

/// A tensor of one element, which counts its writes as PyTorch's do.
struct Scalar {
  double value = 0;
  std::uint64_t identity = 0;
  std::uint64_t version = 0;
  int in_flight = 0;  // how many operations are using it. A write then fails the test
};

/// A parameter whose gradient is a Scalar.
class ScalarParameter final : public reducer::Parameter {
 public:
  reducer::Form form() override;
  reducer::Stamp stamp() override;
  void announce_accumulations() override { announces = true; }
  void unshare() override {}
  void abandon() override;
  void adopt_stand_in() override { gradient = stand_in; }
  void set_to_zero() override { scale(0); }
  bool is_zero() override { return gradient->value == 0; }
  void keep_copy() override { copy_ = gradient->value; }
  void add_copy(double factor) override { add(factor * copy_.value()); }
  void drop_copy() override { copy_.reset(); }

  std::shared_ptr<Scalar> make(double value);
  void add(double term);
  void scale(double factor);

  std::shared_ptr<Scalar> gradient;
  std::shared_ptr<Scalar> stand_in;
  bool announces = false;

 private:
  std::optional<double> copy_;
  std::uint64_t tensors_ = 0;
};

class ReducerGroup;

/// One member: a Reducer, the framework around it, and a queue of things for its program to do.
class SimulatedMember final : public reducer::Network, public reducer::Optimizer {
 public:
  using Action = std::function<void()>;

  SimulatedMember(ReducerGroup& group, Member member, ReduceOp op, std::size_t parameter_count,
                  std::size_t bucket_size);

  /// These add to its program. A pass adds `terms` to the gradients with those indices, in order.
  void then(Action action) { program_.push_back(std::move(action)); }
  void backward(const std::vector<std::pair<std::size_t, double>>& terms, bool reduces,
                bool raises = false);
  void step(reducer::StepRequest request = {});
  void join();
  void scale_gradients(double factor);
  void drop_gradients();

  /// Does one thing, if it can.
  bool advance();
  [[nodiscard]] bool has_ended() const;
  [[nodiscard]] bool has_joined() const { return has_joined_; }

  std::vector<std::shared_ptr<ScalarParameter>> parameters;
  reducer::Reducer machine;
  /// For each step, the gradients as it began to update.
  std::vector<std::vector<std::optional<double>>> steps;
  std::vector<reducer::StepChecks> checks_by_step;
  std::vector<std::string> warnings;
  std::string error;  // that has ended its program
  std::size_t steps_taken = 0;
  std::size_t buckets_sent = 0;
  bool has_scaler = false;

 private:
  friend class ReducerGroup;

  /// This member's part of one operation.
  struct Part {
    std::vector<std::shared_ptr<Scalar>> tensors;
    reducer::Vote vote;
    reducer::Withheld withheld;
    reducer::Withheld joined;
    bool is_done = false;
  };

  std::shared_ptr<Part> submit(const std::string& name, Part part);
  [[nodiscard]] bool has_arrived() const;
  [[nodiscard]] double norm(const reducer::Parameter* ignored, bool as_measured) const;

  void send_bucket(const std::shared_ptr<const reducer::Plan>& plan, std::size_t index,
                   reducer::Contents contents, bool computes_next) override;
  void send_vote(const std::shared_ptr<const reducer::Plan>& plan,
                 const reducer::Vote& vote) override;
  void send_withheld(const reducer::Plan& plan, const reducer::Withheld& withheld) override;
  bool send_extras(std::span<reducer::Parameter* const> /*sparse*/) override { return false; }
  void end_sync() override { buckets_.clear(); }
  [[nodiscard]] const reducer::Vote& merged_vote() const override { return vote_->vote; }
  [[nodiscard]] reducer::Withheld joined() const override { return vote_->joined; }
  [[nodiscard]] reducer::Withheld merged_withheld() const override { return count_->withheld; }

  std::string name() override { return "optimizer"; }
  void refresh() override {}
  void count_sync() override {}
  std::int64_t pass_number() override { return passes_; }
  bool has_loss_scaler() override { return has_scaler; }
  void warn(const std::string& message) override { warnings.push_back(message); }
  void measure() override;
  double growth(const reducer::Parameter* ignored) override;

  ReducerGroup* group_;
  reducer::UnevenPass uneven_pass_;
  std::deque<Action> program_;
  std::function<bool()> blocked_until_;
  std::map<std::string, std::shared_ptr<Part>> pending_;
  std::vector<std::shared_ptr<Part>> buckets_;
  std::shared_ptr<Part> vote_;
  std::shared_ptr<Part> count_;
  std::vector<double> measured_;
  std::int64_t passes_ = 0;
  bool has_joined_ = false;
};

/// The members, and the operations that they have in flight.
class ReducerGroup {
 public:
  /// Each parameter counts as one byte.
  ReducerGroup(std::size_t size, ReduceOp op, std::size_t parameters, std::size_t bucket_size);

  /// Runs the programs, in a random interleaving, until none can go on or one has raised. A wait
  /// that may be deferred is deferred only then.
  void run(std::mt19937& random);

  /// The error of the lowest member that has raised one.
  [[nodiscard]] std::string error() const;

  std::deque<SimulatedMember> members;

 private:
  bool end_an_operation();
  void end_operation(const std::string& name);
  bool defer_a_wait();

  ReduceOp op_;
};

}  // namespace roundel::test
