// Finds NCCL at run time.
#pragma once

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

}  // namespace roundel::gpu::nccl
