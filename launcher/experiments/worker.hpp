// A sweep's worker, which runs one trial at a time. A sweep is a job whose ranks are workers. Each
// connects to the launcher's trial queue, with the messages that a supervisor uses:
//
//   queue                  worker
//                  <-      kHello
//   kStart         ->                  with all of the trial's variables
//                  <-      kOutput
//                  <-      kMilestone  the trial has been pre-empted
//                  <-      kErrors     a remark on the trial, for the user
//                  <-      kExit       once nothing of the trial is left; then the next kStart
//   end of data    ->
#pragma once

#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// The hidden subcommand under which a worker runs.
inline constexpr const char* kWorkerCommand = "_worker";
/// The variables that give a worker the queue's ConnectInfo, and the ranks of each trial.
inline constexpr const char* kQueueVariable = "_ROUNDEL_QUEUE";
inline constexpr const char* kTrialRanksVariable = "_ROUNDEL_TRIAL_RANKS";

/// A trial's variables: the sweep's, with the worker's GPUs and threads, and without the
/// scheduler's list of tasks and hosts, since a trial is a job of its own. For the same reason, a
/// MASTER_ADDR and MASTER_PORT are replaced. `gpus` are those of the worker's host.
Environment trial_environment(Environment sweep, const Environment& worker, const Words& gpus);

/// Runs trials until the queue closes the connection or a signal comes. Returns the exit status.
int run_sweep_worker();

}  // namespace roundel::launcher
