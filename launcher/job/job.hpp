// One launch, from starting the driver to the end of the last rank.
#pragma once

#include "launcher/job/lobby.hpp"
#include "launcher/job/roster.hpp"

namespace roundel::launcher {

/// Keeps an eye on the hosts from within a job's event loop.
class Lookout {
 public:
  virtual ~Lookout() = default;

  /// Returns when to call look() at the latest.
  virtual Time watch(Poll& poll) = 0;
  /// After each round: what the user should be told.
  virtual Words look() = 0;
  /// Whether the job would be laid out differently if it started now.
  [[nodiscard]] virtual bool has_news() const = 0;
};

/// It borrows, for the length of a call.
struct Launch {
  const Options& options;
  const Shares& shares;
  std::string_view driver_name;
  Words driver_arguments;
  Environment driver_environment;
  /// All but what is known only once the ranks have called in.
  Start start;
  int start_timeout = 0;  // in seconds; 0 is none
  Lookout* lookout = nullptr;
};

/// A plain value.
struct Outcome {
  int status = 0;
  std::optional<Failure> failure;  // if a rank is to blame
  std::vector<Hello> hellos;       // by rank, if the status is 0
  int stopped_by = 0;              // the signal that ended it, if one did
  Shares shares{};
  bool has_started = false;
  bool has_had_signal = false;  // to end, or a warning
  bool is_cancelled = false;    // a signal to end came, if only after a failure
  bool is_for_new_hosts = false;
  bool lacks_shared_folder = false;
  std::vector<int> lost_ranks{};
};

/// Those by which a user or a scheduler ends a job.
std::vector<int> signals_to_end();

/// It says itself why a job has failed. Signals are held back from its first call on, and handled
/// only during one.
Outcome run_job(Launch launch, Lobby lobby);

}  // namespace roundel::launcher
