// A request: the arguments of one collective call.
#pragma once

#include <algorithm>
#include <optional>

#include "ops/layout.hpp"
#include "ops/nccl/nccl_abi.hpp"
#include "ops/reduction.hpp"
#include "runtime/submission/proposal.hpp"

namespace roundel {

/// The device number of host memory, where a GPU's ordinal is expected.
inline constexpr int kHost = -1;

/// The peer of an operand that is not meant for one rank in particular.
inline constexpr int kNoPeer = -1;

/// One tensor of a request.
struct Operand {
  TensorView input;
  /// Absent means in place, unless the request allocates its result.
  std::optional<TensorView> output;
  /// An optional name for a tensor of a grouped call. Ranks must agree on it, and errors quote it.
  std::string label;
  /// The ordinal of the GPU that the input and the output are on, or kHost.
  int device = kHost;
  /// A global rank, in an allgather, reducescatter or alltoall that has outputs. With a peer, the
  /// operand is a whole block: in an allgather the peer's input reaches every rank's output; in a
  /// reducescatter the total reaches the peer's output; in an alltoall the input goes to the peer,
  /// and the output comes from it. Without one, the tensors hold the ranks' blocks in row-major
  /// order. Either all of a request's operands have a peer, or none. In a send or a receive it is
  /// the rank at the other end, and a receive without one takes a message from any.
  int peer = kNoPeer;

  [[nodiscard]] const TensorView& destination() const { return output ? *output : input; }
};

/// The arguments of one collective call. The memory that it points to must stay valid until the
/// operation is done. A plain value.
struct Request {
  Kind kind = Kind::kBarrier;
  int process_set = 0;
  std::string name;  // empty for an unnamed operation
  /// Any number, but exactly one if the request allocates its result.
  std::vector<Operand> operands;
  /// Whether an allgather, alltoall or reducescatter writes into the caller's memory.
  bool has_outputs = false;
  /// Why the outputs cannot hold the result, or empty if they can. It is part of the signature, so
  /// that one rank's mistake fails the operation on all of them.
  std::string misfit;
  /// The ranks that a compiled graph expects the process set to have. Empty means any.
  std::vector<int> expected_ranks;
  /// Whether to leave the labels out of the signature. It is for names that a framework numbers by
  /// itself, which may differ between ranks.
  bool labels_may_differ = false;
  /// Whether the ranks' tensors need only have as many elements, as in torch.distributed.
  bool shapes_may_differ = false;

  ReduceOp op = ReduceOp::kSum;
  double prescale = 1.0;
  double postscale = 1.0;
  bool allows_half_sums = false;                    // see Reduction
  int root = 0;                                     // a global rank
  std::optional<std::vector<std::int64_t>> splits;  // alltoall's rows for each group rank
  std::int64_t tag = 0;                             // a send matches only a receive with the same
  std::string change;                               // kChangeSets: a description that ranks compare
  /// The framework's stream. The work enqueued on it so far produces the GPU tensors.
  gpu::StreamHandle stream = nullptr;
  /// Whether that stream is capturing a CUDA graph, which the runtime finds out. In a barrier, it
  /// marks the vote on a replay.
  bool is_captured = false;
};

constexpr bool reduces(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kReducescatter;
}

constexpr bool is_elementwise(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kBroadcast;
}

constexpr bool has_result(Kind kind) {
  return kind == Kind::kAllgather || kind == Kind::kAlltoall || kind == Kind::kReducescatter;
}

inline bool allocates_result(const Request& request) {
  return has_result(request.kind) && !request.has_outputs;
}

inline bool has_peers(const Request& request) {
  return !request.operands.empty() && request.operands.front().peer != kNoPeer;
}

/// Whether each output has the shape of its input, so that a dense tensor can be sent in the order
/// of its memory. The tensors of any other request are sent in row-major order.
inline bool keeps_shapes(const Request& request) {
  return is_elementwise(request.kind) ||
         (request.kind == Kind::kAllgather && has_peers(request) && request.misfit.empty());
}

inline bool has_gpu_tensors(const Request& request) {
  return std::any_of(request.operands.begin(), request.operands.end(),
                     [](const Operand& operand) { return operand.device != kHost; });
}

inline std::size_t bytes_of(const Request& request) {
  std::size_t bytes = 0;
  for (const Operand& operand : request.operands) bytes += bytes_of(operand.input);
  return bytes;
}

/// Whether a request that keeps_shapes() can treat the operand as plain bytes, with no copy.
inline bool travels_in_memory_order(const Operand& operand) {
  return is_dense(operand.input) && same_layout(operand.input, operand.destination());
}

/// The index of the global rank `rank` in `ranks`, which are sorted.
inline std::size_t group_rank_of(int rank, std::span<const int> ranks) {
  return static_cast<std::size_t>(std::lower_bound(ranks.begin(), ranks.end(), rank) -
                                  ranks.begin());
}

}  // namespace roundel
