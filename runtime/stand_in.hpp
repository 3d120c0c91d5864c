// How a member that has joined takes part in the others' operations.
#pragma once

#include "ops/channel.hpp"
#include "runtime/gpu/binding.hpp"
#include "runtime/operation.hpp"

namespace roundel {

/// An operation like the one proposed, on zeros of its own; with no rows, where members may differ
/// in that. Throws CollectiveError if it needs a GPU, and there is none or no room on it.
std::shared_ptr<Operation> stand_in_for(const Proposal& proposal, Binding& binding);

/// Collective among `ranks`, which are sorted. If the operation cannot do without its absent ones,
/// `refusal` says why, alike on every member.
Task check_absences(const Operation& operation, std::span<const int> ranks, int rank,
                    Channel& channel, std::string& refusal);

}  // namespace roundel
