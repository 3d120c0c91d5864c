// Whether a job that has ended is started again, and without which hosts. It does no I/O.
#pragma once

#include "launcher/job/job.hpp"
#include "launcher/recovery/host_pool.hpp"

namespace roundel::launcher {

/// Whether to restart, and what to tell the user. A plain value.
struct Decision {
  bool restarts = false;
  Words notes{};
};

/// What the policy needs to know of an elastic job. It borrows its references for the length of a
/// call.
struct ElasticState {
  HostPool& pool;
  const HostShares& in_use;  // the hosts of the last launch, under the pool's names
  int min_ranks;
  bool has_discovery;
  bool has_made_progress;  // the last launch made a commit, or ran for a long time
};

/// Counts a job's failures and restarts, and decides what follows each launch. A plain value.
class RestartPolicy {
 public:
  explicit RestartPolicy(Recovery recovery) : recovery_(std::move(recovery)) {}

  /// Decides after a launch whose ranks had started. `elastic` is null unless the job is elastic.
  Decision decide(const Outcome& outcome, const ElasticState* elastic, Time time);
  [[nodiscard]] int restarts() const { return restarts_; }

 private:
  Decision after_failure(const Outcome& outcome, const ElasticState* elastic, Time time);
  Decision leave_out_hosts(const Outcome& outcome, const ElasticState& elastic, Time time);

  Recovery recovery_;
  int restarts_ = 0;
  int failures_ = 0;
  std::string last_failed_host_;  // where the last failure was
  bool was_last_a_failure_ = false;
};

}  // namespace roundel::launcher
