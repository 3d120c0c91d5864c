// Whether a job that has ended is started again, and without which hosts. It does no I/O.
#pragma once

#include "launcher/job/job.hpp"
#include "launcher/recovery/host_pool.hpp"

namespace roundel::launcher {

/// A plain value.
struct Decision {
  bool restarts = false;
  Words notes{};
};

/// What an elastic job has to fall back on. It borrows, for the length of a call.
struct Reserves {
  HostPool& pool;
  const Shares& in_use;  // under the pool's names
  int min_ranks;
  bool has_discovery;
  bool has_got_further;  // than the launch before
};

/// A plain value.
class RestartPolicy {
 public:
  explicit RestartPolicy(Recovery recovery) : recovery_(std::move(recovery)) {}

  /// For a job whose ranks had started. `reserves` is null unless it is elastic.
  Decision decide(const Outcome& outcome, const Reserves* reserves, Time time);
  [[nodiscard]] int restarts() const { return restarts_; }

 private:
  Decision after_failure(const Outcome& outcome, const Reserves* reserves, Time time);
  Decision leave_out_hosts(const Outcome& outcome, const Reserves& reserves, Time time);

  Recovery recovery_;
  int restarts_ = 0;
  int failures_ = 0;
  std::string last_culprit_;  // a host
  bool was_last_a_failure_ = false;
};

}  // namespace roundel::launcher
