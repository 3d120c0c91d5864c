// A real allreduce, checked and timed.
#pragma once

#include "runtime/api/runtime.hpp"

namespace roundel::doctor {

/// A plain value.
struct Trial {
  double seconds = 0;  // the median of the calls
  bool is_right = false;
};

/// Collective. It sums `bytes` of floats, `calls` times, on the GPU `device` or on kHost.
Trial try_allreduce(Runtime& runtime, int device, std::size_t bytes, int calls);

}  // namespace roundel::doctor
