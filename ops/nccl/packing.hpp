// Moves a list of tensors into a buffer and back, through the batched kernel.
#pragma once

#include "ops/nccl/stream.hpp"

namespace roundel::gpu {

/// A range of a list's elements, and the address at which they are packed. The range is clipped to
/// the end of the list.
struct Window {
  std::size_t first;
  std::size_t count;
  std::byte* buffer;
};

/// Appends the runs that pack() would convert, so that one launch can pack several lists.
void add_runs_to_pack(const Conversion& how, const ByteList& list, Window window,
                      std::vector<Run>& runs);

void pack(const Stream& stream, const Conversion& how, const ByteList& list, Window window);
void unpack(const Stream& stream, const Conversion& how, const ByteList& list, Window window);

}  // namespace roundel::gpu
