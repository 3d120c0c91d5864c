// Helpers for the checks that measure time.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "common/environment.hpp"

namespace roundel::test {

inline constexpr int kRepeats = 7;

/// Whether the GPU is the simulation, which is slow and whose times mean nothing.
inline bool is_rehearsal() { return current_environment().contains("GPU_CHECK_REHEARSAL"); }

inline double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

/// Prints a line for tools/gpu-check's summary, unless the GPU is simulated.
inline void print_timing(std::string_view text) {
  if (!is_rehearsal()) fmt::print("result: {}\n", text);
}

}  // namespace roundel::test
