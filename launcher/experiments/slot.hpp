// A place for one trial at a time. A sweep is a job whose ranks are slots, and each of those calls
// the launcher's queue as a supervisor calls the launcher:
//
//   queue                  slot
//                  <-      kHello
//   kStart         ->                  with all of the trial's variables
//                  <-      kOutput
//                  <-      kExit       once nothing of the trial is left, and so on
//   end of data    ->
#pragma once

#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

inline constexpr const char* kSlotCommand = "_slot";
inline constexpr const char* kQueueVariable = "_ROUNDEL_QUEUE";
inline constexpr const char* kTrialRanksVariable = "_ROUNDEL_TRIAL_RANKS";

/// The sweep's variables, with the slot's GPUs and threads, and without the scheduler's list of
/// tasks and hosts: a trial is a job of its own. `gpus` are those of the slot's host.
Environment trial_environment(Environment sweep, const Environment& slot, const Words& gpus);

int serve_as_slot();

}  // namespace roundel::launcher
