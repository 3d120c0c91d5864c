// The hosts of an elastic job, as they come and go.
#pragma once

#include "launcher/input/hosts.hpp"
#include "launcher/recovery/policy.hpp"
#include "launcher/system/hardware.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

/// Runs --host-discovery-script about once a second, without blocking.
class Discovery {
 public:
  /// The first run blocks, and its failure throws.
  Discovery(std::string script, Environment environment);

  /// The hosts from the last run that succeeded. The list may be empty.
  [[nodiscard]] const Hosts& hosts() const { return hosts_; }

  /// Adds the script's output to `poll`. Returns the latest time at which to call advance().
  Time watch(Poll& poll);
  /// Starts a run that is due, or reads one that has ended. Returns the run's problem, if it had
  /// one that the run before did not.
  std::string advance();

 private:
  void read(const Captured& answer);

  Words command_;
  Environment environment_;
  Hosts hosts_;
  std::optional<Capture> running_;
  Time next_run_;
  std::string last_problem_;
};

/// Finds an elastic job's hosts, counts their slots, waits for enough of them, and notices changes
/// while the job runs.
class ElasticHosts final : public JobHook {
 public:
  /// Throws BadInput or LaunchError, as the next two do.
  explicit ElasticHosts(Options options);

  /// Waits until a job can start, and chooses its hosts. Returns the signal that has ended the
  /// wait, or 0.
  int wait_for_hosts();
  /// After a job has failed to start: tries each of its hosts, and leaves out those that fail.
  /// Returns whether there were any.
  bool drop_unreachable_hosts(const Options& job);

  [[nodiscard]] const HostShares& in_use() const { return in_use_; }
  [[nodiscard]] ElasticState state(bool has_made_progress) {
    return {pool_, in_use_, min_ranks_, discovery_.has_value(), has_made_progress};
  }

  Time watch(Poll& poll) override;
  Words update() override;
  [[nodiscard]] bool have_hosts_changed() const override { return have_hosts_changed_; }

 private:
  [[nodiscard]] Hosts listed_hosts() const;
  void count_slots();
  void refresh_pool();

  Options options_;
  ThisHost this_host_;
  std::optional<Discovery> discovery_;
  HostPool pool_;
  /// The slots of the hosts that came without a count. Hosts can be surveyed only between jobs, so
  /// one that appears later is taken to have `usual_slots_`, the largest count.
  std::map<std::string, int> counted_slots_;
  int usual_slots_ = 0;
  int min_ranks_ = 0;
  HostShares in_use_;
  Time next_update_{};
  bool have_hosts_changed_ = false;
};

}  // namespace roundel::launcher
