// Limits the algorithms that NCCL chooses among.
#pragma once

#include <cstdlib>

namespace roundel::gpu::nccl {

inline constexpr const char* kAlgorithmVariable = "NCCL_ALGO";
inline constexpr const char* kRingOnly = "Ring";
/// An NVSwitch that does the additions itself (NVLS) may order them differently in each run.
inline constexpr const char* kRepeatableOnly = "^NVLS,NVLSTree";

// NOLINTBEGIN(concurrency-mt-unsafe): as NCCL itself and PyTorch's NCCL process group do
inline bool are_algorithms_limited() { return std::getenv(kAlgorithmVariable) != nullptr; }

/// A scope guard that sets NCCL_ALGO, unless the user has set it. NCCL reads the variable whenever
/// it creates a communicator, and has no API for the same choice.
class AlgorithmLimit {
 public:
  explicit AlgorithmLimit(const char* algorithms) : is_ours_(!are_algorithms_limited()) {
    if (is_ours_) setenv(kAlgorithmVariable, algorithms, 0);
  }
  ~AlgorithmLimit() {
    if (is_ours_) unsetenv(kAlgorithmVariable);
  }
  // NOLINTEND(concurrency-mt-unsafe)
  AlgorithmLimit(const AlgorithmLimit&) = delete;
  AlgorithmLimit& operator=(const AlgorithmLimit&) = delete;

 private:
  bool is_ours_;
};

}  // namespace roundel::gpu::nccl
