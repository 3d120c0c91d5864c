// `roundel doctor`, as one rank runs it.
#pragma once

#include "runtime/api/runtime.hpp"

namespace roundel::doctor {

/// Collective. Rank 0 prints the ranks' places, the trials and the findings. Returns whether every
/// sum was right.
bool check_up(Runtime& runtime, const Environment& environment);

}  // namespace roundel::doctor
