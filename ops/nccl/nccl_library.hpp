// Finds NCCL at run time.
#pragma once

#include <string>

#include "ops/nccl/nccl_abi.hpp"

namespace roundel::gpu::nccl {

/// A plain value.
struct Library {
  Table table{};
  int version = 0;
  /// Why the table cannot be used, or empty.
  std::string problem;
};

/// Takes the copy that the process has already, which is PyTorch's, before searching for one.
/// The loader keeps one library of each name, so loading another before PyTorch would break that.
Library load_library(const char* name = "libnccl.so.2");

/// Such as "2.28.9".
std::string version_text(int version);

}  // namespace roundel::gpu::nccl
