// Identity contributions: how a rank that has called join() takes part in the others' operations.
#pragma once

#include "ops/control_channel.hpp"
#include "runtime/submission/gpu_binding.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// Builds an operation with the proposal's signature, whose tensors change no result: they hold the
/// identity of the reduction, such as 0 for a sum. Where row counts may differ, they have no rows.
/// Throws CollectiveError if it needs a GPU, and there is none or no room on it.
std::shared_ptr<Operation> identity_contribution_for(const Proposal& proposal, GpuBinding& binding);

/// Checks that the operation makes sense although some members have joined. If it does not, as when
/// a broadcast's root has joined, every member gets the same reason in `refusal`. It is collective
/// among `ranks`, which are sorted.
Task check_absences(const Operation& operation, std::span<const int> ranks, int rank,
                    ControlChannel& channel, std::string& refusal);

}  // namespace roundel
