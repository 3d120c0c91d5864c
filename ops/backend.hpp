// The interface between the runtime and everything that moves tensors.
#pragma once

#include <span>

#include "ops/byte_list.hpp"
#include "ops/reduction.hpp"
#include "ops/task.hpp"

namespace roundel {

/// A view of one list for each group rank.
struct Blocks : std::span<const ByteList> {
  // NOLINTNEXTLINE(google-explicit-constructor): it converts as a span does
  Blocks(const std::vector<ByteList>& lists, bool are_one_array = false)
      : span(lists), is_one_array(are_one_array) {}

  /// Whether on every rank the blocks are consecutive parts of one buffer. A back end cannot tell
  /// that from the addresses, since separate tensors may be adjacent on one rank by chance.
  bool is_one_array;
};

/// The collectives of a fixed group of ranks. Every rank makes the same calls in the same order,
/// one at a time, from one thread at a time. Each span has one list for each group rank. The ranks
/// must agree on sizes, but each may divide its lists into buffers anywhere between elements.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Reduces every rank's `input` into `output`, which may be the same list. Every rank gets the
  /// same bits.
  virtual Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) = 0;

  /// Group rank i gets the reduction of every rank's blocks[i]. `output` may be this rank's own
  /// block.
  virtual Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) = 0;

  virtual Task broadcast(const ByteList& data, std::size_t root) = 0;

  /// blocks[i] gets the `input` of group rank i. `input` may be this rank's own block.
  virtual Task allgather(const ByteList& input, Blocks blocks) = 0;

  /// outgoing[i] is sent to group rank i, and incoming[i] is received from it.
  virtual Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) = 0;

  /// A back end may hold calls back to launch them as one group. This ends that group.
  virtual Task end_group() { co_return; }
};

}  // namespace roundel
