// Moves a list of tensors into a buffer and back, through the batched kernel.
#pragma once

#include "ops/nccl/stream.hpp"

namespace roundel::gpu {

/// Elements of a list, as many of them as exist, and their place in the buffer.
struct Window {
  std::size_t first;
  std::size_t count;
  std::byte* buffer;
};

/// For packing several lists in one launch.
void add_runs_to_pack(const Conversion& how, const ByteList& list, Window window,
                      std::vector<Run>& runs);

void pack(const Stream& stream, const Conversion& how, const ByteList& list, Window window);
void unpack(const Stream& stream, const Conversion& how, const ByteList& list, Window window);

}  // namespace roundel::gpu
