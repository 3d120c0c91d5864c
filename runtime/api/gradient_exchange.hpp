// Connects a Reducer to the runtime. Its buckets and its vote are persistent operations, so they
// are validated once and not in every step.
#pragma once

#include "runtime/api/runtime.hpp"
#include "runtime/reducer/reducer.hpp"

namespace roundel {

/// The Network of a Reducer, and the loop that waits for it. A subclass supplies the tensors.
/// Reducer's threading rule applies.
class GradientExchange : public reducer::Network {
 public:
  /// The runtime may change from one call to the next, as after shutdown() and init().
  using RuntimeSource = std::shared_ptr<Runtime> (*)();

  /// `model` has the process set and the arithmetic of the buckets.
  GradientExchange(RuntimeSource runtime, Request model)
      : runtime_(runtime), model_(std::move(model)) {}

  /// Waits for each operation that the reducer's last event needs, until the event is complete.
  void drive(reducer::Reducer& reducer);

  void send_vote(const std::shared_ptr<const reducer::Plan>& plan, const reducer::Vote& vote) final;
  void send_withheld(const reducer::Plan& plan, const reducer::Withheld& withheld) final;
  bool send_extras(std::span<reducer::Parameter* const> /*sparse*/) override { return false; }
  void end_sync() override { small_work_ = {}; }
  [[nodiscard]] const reducer::Vote& merged_vote() const final { return *vote_; }
  [[nodiscard]] reducer::Withheld joined() const final;
  [[nodiscard]] reducer::Withheld merged_withheld() const final { return *withheld_; }

 protected:
  /// Starts the allreduce of a bucket, in place on `tensors`. It prepares the operation again only
  /// if the plan has changed, or a tensor has changed in anything but its address.
  Work start_bucket(const std::shared_ptr<const reducer::Plan>& plan, std::size_t index,
                    std::span<const Operand> tensors, bool computes_next, gpu::StreamHandle stream);
  /// The ranks that had joined when the last vote was merged.
  [[nodiscard]] const RankSet& joined_ranks() const { return joined_ranks_; }

  /// Each waits for one stage of the sync. Those that return a bool do so as Work::wait() does.
  virtual bool wait(const Work& work, Defer defer) { return work.wait({.defer = defer}); }
  virtual void wait_for_buckets() = 0;
  virtual bool wait_for_extras(Defer /*defer*/) { return true; }

 private:
  void follow(const std::shared_ptr<const reducer::Plan>& plan);
  bool wait_for(reducer::Stage stage, Defer defer);

  RuntimeSource runtime_;
  Request model_;
  std::shared_ptr<const reducer::Plan> plan_;  // that the operations were prepared for
  std::vector<PreparedOperation> buckets_;
  PreparedOperation prepared_vote_;
  std::shared_ptr<reducer::Vote> vote_;
  std::shared_ptr<reducer::Withheld> withheld_;
  Work small_work_;  // the vote or the count, until it has arrived
  RankSet joined_ranks_;
  bool has_first_joined_ = false;
};

/// Prepares the merging of the members' votes, in place. The operation keeps `vote` alive.
PreparedOperation prepare_vote(Runtime& runtime, const std::string& optimizer, int process_set,
                               const std::shared_ptr<reducer::Vote>& vote);

}  // namespace roundel
