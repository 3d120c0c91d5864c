// How a member that has joined takes part in the others' operations.
#pragma once

#include "ops/control_channel.hpp"
#include "runtime/submission/gpu_binding.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// An operation like the one proposed, on zeros of its own; with no rows, where members may differ
/// in that. Throws CollectiveError if it needs a GPU, and there is none or no room on it.
std::shared_ptr<Operation> zero_contribution_for(const Proposal& proposal, GpuBinding& binding);

/// Collective among `ranks`, which are sorted. If the operation cannot do without its absent ones,
/// `refusal` says why, alike on every member.
Task check_absences(const Operation& operation, std::span<const int> ranks, int rank,
                    ControlChannel& channel, std::string& refusal);

}  // namespace roundel
