// Lays a list of tensors out in a buffer, for the batched kernels.
//
// Each run of the list begins at a multiple of kSlot elements, so that a kernel can use 16-byte
// accesses whatever the runs' lengths. The padding is not initialised. It is sent and reduced too,
// but never unpacked.
#pragma once

#include "ops/nccl/stream.hpp"

namespace roundel::gpu {

inline constexpr std::size_t kSlot = sizeof(WidestWord);

constexpr std::size_t padded(std::size_t count) { return (count + kSlot - 1) / kSlot * kSlot; }

/// How many elements of `element` bytes the list takes when it is packed.
std::size_t packed_count(const ByteList& list, std::size_t element);
std::size_t longest_packed(std::span<const ByteList> lists, std::size_t element);

/// A range of the elements of a packed list, and the address at which it lies. It begins at a
/// multiple of kSlot, and is clipped to the end of the list.
struct Window {
  std::size_t first;
  std::size_t count;
  std::byte* buffer;
};

/// These append to `runs`, so that one launch can convert several lists.
void add_runs_to_pack(const Conversion& how, const ByteList& list, Window window,
                      std::vector<Run>& runs);
void add_runs_to_unpack(const Conversion& how, const ByteList& list, Window window,
                        std::vector<Run>& runs);

void pack(const Stream& stream, const Conversion& how, const ByteList& list, Window window);
void unpack(const Stream& stream, const Conversion& how, const ByteList& list, Window window);

}  // namespace roundel::gpu
