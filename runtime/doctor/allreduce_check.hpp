// The doctor's test allreduce, which is checked and timed.
#pragma once

#include "runtime/api/runtime.hpp"

namespace roundel::doctor {

/// The outcome of check_allreduce(). A plain value.
struct AllreduceCheck {
  double seconds = 0;  // the median of the calls
  bool is_right = false;
};

/// Sums `bytes` of floats across all ranks, `calls` times. `device` is a GPU's ordinal or kHost. It
/// is collective.
AllreduceCheck check_allreduce(Runtime& runtime, int device, std::size_t bytes, int calls);

}  // namespace roundel::doctor
