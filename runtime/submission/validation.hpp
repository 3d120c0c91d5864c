// The checks on a request that need no other rank.
#pragma once

#include "runtime/submission/request.hpp"

namespace roundel {

/// Throws UsageError if the request is wrong in a way that this rank can see alone. `ranks` are the
/// members of its process set, sorted.
void validate(const Request& request, std::span<const int> ranks);

/// The value of Request::misfit on the global rank `rank`, for a request that has been validated.
std::string misfit_of(const Request& request, std::span<const int> ranks, int rank);

/// Throws UsageError if a CUDA graph could not replay the request.
void validate_capture(const Request& request);

}  // namespace roundel
