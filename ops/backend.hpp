// The interface between the runtime and everything that moves tensors.
#pragma once

#include <span>

#include "ops/byte_list.hpp"
#include "ops/reduction.hpp"
#include "ops/task.hpp"

namespace roundel {

/// Collectives among a fixed group, whose members are numbered from 0. Every member makes the same
/// calls in the same order, one at a time, from one thread at a time. A span has one list per
/// member. Members must agree on sizes, but may cut their lists anywhere between elements.
class Backend {
 public:
  virtual ~Backend() = default;

  /// `output` may be `input`. Every member gets the same bits.
  virtual Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) = 0;

  /// Member i gets the reduction of every member's blocks[i].
  virtual Task reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                             const ByteList& output) = 0;

  virtual Task broadcast(const ByteList& data, std::size_t root) = 0;

  /// blocks[i] gets member i's `input`, which may be that member's own block.
  virtual Task allgather(const ByteList& input, std::span<const ByteList> blocks) = 0;

  /// incoming[i] gets what member i has in its `outgoing` for this member.
  virtual Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) = 0;
};

}  // namespace roundel
