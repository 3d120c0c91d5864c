// Chooses and builds the path that a process set's votes and tensors take.
#pragma once

#include "ops/backend.hpp"
#include "ops/control_channel.hpp"
#include "ops/tiered/hosts.hpp"
#include "runtime/startup/rank_context.hpp"

namespace roundel {

/// The threading rules of Channel and Backend apply. Rounds and collectives must take turns.
struct CpuCommunicator {
  std::unique_ptr<ControlChannel> channel;
  std::unique_ptr<Backend> backend;
  /// Messages ring no doorbell, so whoever waits for one has to keep looking.
  bool needs_polling = true;
  std::string_view path;
};

/// Collective among `ranks`, which are sorted.
Task connect(const RankContext& context, int process_set, const std::vector<int>& ranks,
             CpuCommunicator& cpu);

}  // namespace roundel
