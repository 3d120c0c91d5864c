// Finds NCCL at run time, and limits the algorithms that it chooses among.
#pragma once

#include <cstdlib>
#include <string>

#include "ops/nccl/nccl_abi.hpp"

namespace roundel::gpu::nccl {

/// The result of loading NCCL: its functions and version, or why it is unusable. A plain value.
struct Library {
  Table table{};
  int version = 0;
  /// Why the table cannot be used, or empty.
  std::string problem;
};

/// Loads NCCL, preferring a copy that the process has loaded already, such as PyTorch's. The
/// dynamic loader keeps one library of each name, so loading another copy before PyTorch would
/// break PyTorch.
Library load_library(const char* name = "libnccl.so.2");

/// Formats an NCCL version, such as "2.28.9".
std::string version_text(int version);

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
