// One launch, from starting the MPI launcher to the end of the last rank.
#pragma once

#include "launcher/job/descriptor_budget.hpp"
#include "launcher/job/listener.hpp"
#include "launcher/job/rank_status_table.hpp"

namespace roundel::launcher {

/// Extra work that runs inside a job's event loop: following an elastic job's hosts, or handing out
/// a sweep's trials.
class JobHook {
 public:
  virtual ~JobHook() = default;

  /// Adds the hook's descriptors to `poll`. Returns the latest time at which to call update().
  virtual Time watch(Poll& poll) = 0;
  /// Called after each poll. Returns the messages to show the user.
  virtual Words update() = 0;
  /// Whether the job would be laid out differently if it started now.
  [[nodiscard]] virtual bool have_hosts_changed() const = 0;
  /// How many descriptors it will hold, if that grows with the job.
  [[nodiscard]] virtual std::size_t descriptors_needed() const { return 0; }
};

/// The arguments of run_job(). It borrows its references for the length of that call.
struct Launch {
  const Options& options;
  const HostShares& shares;
  std::string_view mpi_launcher_name;
  Words mpi_launcher_arguments;
  Environment mpi_launcher_environment;
  /// The kStart message, less what is known only once the supervisors have connected.
  Start start;
  DescriptorBudget budget;
  int start_timeout = 0;  // in seconds; 0 is none
  JobHook* hook = nullptr;
};

/// How a launch ended, with what is needed to decide on a restart. A plain value.
struct Outcome {
  int status = 0;
  std::optional<Failure> failure;  // if a rank caused the job to fail
  std::vector<Hello> hellos;       // by rank, if the status is 0
  int stopped_by = 0;              // the signal that ended it, if one did
  HostShares shares{};
  bool has_started = false;
  bool has_had_signal = false;  // a terminating signal, or a scheduler's warning signal
  bool is_cancelled = false;    // a terminating signal came, even if after a failure
  bool is_for_new_hosts = false;
  bool lacks_shared_folder = false;
  std::vector<int> lost_ranks{};
};

/// The signals by which a user or a scheduler ends a job.
std::vector<int> signals_to_end();

/// Runs a job to its end, and prints why if it fails. From the first call on, signals stay blocked,
/// and they are handled only during a call.
Outcome run_job(Launch launch, Listener listener);

}  // namespace roundel::launcher
