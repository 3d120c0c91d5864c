// Limits the algorithms that NCCL chooses among.
#pragma once

#include <cstdlib>

namespace roundel::gpu::nccl {

inline constexpr const char* kAlgorithmVariable = "NCCL_ALGO";
inline constexpr const char* kRingOnly = "Ring";
/// An NVSwitch that does the additions itself (NVLS) may order them differently in each run.
inline constexpr const char* kRepeatableOnly = "^NVLS,NVLSTree";

// NOLINTBEGIN(concurrency-mt-unsafe): as NCCL itself and PyTorch's NCCL group do
inline bool are_algorithms_limited() { return std::getenv(kAlgorithmVariable) != nullptr; }

/// Sets NCCL_ALGO for as long as this lives, unless the user has set it. NCCL reads that as it
/// makes each communicator, and has no other way to be told.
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
