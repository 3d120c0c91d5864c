// Chooses and builds a process set's control channel and CPU back end: shared memory, messages,
// or both.
#pragma once

#include "ops/backend.hpp"
#include "ops/control_channel.hpp"
#include "ops/tiered/hosts.hpp"
#include "runtime/startup/rank_context.hpp"

namespace roundel {

/// What a process set communicates through on the CPU: a control channel for its ballots, and a
/// back end for its tensors. The threading rules of ControlChannel and Backend apply. A round and a
/// collective must not run at the same time.
struct CpuCommunicator {
  std::unique_ptr<ControlChannel> channel;
  std::unique_ptr<Backend> backend;
  /// Ranks count as being on one host only if they share memory.
  tiered::Place place;
  std::string_view path;  // the transport in words, for logs and the timeline
};

/// Builds `cpu` for a process set. It is collective among `ranks`, which are sorted.
Task connect(const RankContext& context, int process_set, const std::vector<int>& ranks,
             CpuCommunicator& cpu);

}  // namespace roundel
