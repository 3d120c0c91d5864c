// Asks the framework for its current CUDA stream. Both functions need the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "ops/nccl/nccl_abi.hpp"

namespace roundel::python {

/// `source` takes a GPU's ordinal, and returns the address of this thread's current stream on it.
/// DLPack's exchange table could answer too, but PyTorch before 2.10 has none.
void set_stream_source(nanobind::callable source);

/// Throws UsageError if there is no source.
gpu::StreamHandle current_stream(int device);

}  // namespace roundel::python
