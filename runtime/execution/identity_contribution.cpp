#include "runtime/execution/identity_contribution.hpp"

#include <fmt/format.h>

#include <Eigen/Core>
#include <bit>
#include <cstring>
#include <limits>

#include "runtime/execution/result_sizes.hpp"
#include "runtime/negotiation/signature.hpp"

namespace roundel {
namespace {

/// A 64-bit word that is filled with copies of `value`.
template <typename T>
std::uint64_t word_of(T value) {
  constexpr std::size_t kWordBytes = 8;
  std::array<T, kWordBytes / sizeof(T)> copies;
  copies.fill(value);
  return std::bit_cast<std::uint64_t>(copies);
}

/// The word of T's identity for the request's op, which is Min, Max or Product.
template <typename T>
std::uint64_t identity_as(const Request& request) {
  using Limits = std::numeric_limits<T>;
  if (request.op == ReduceOp::kProduct) return word_of(T(1));
  // The prescale factor is applied to the identity too, and a negative one reverses the order.
  const bool is_highest = (request.op == ReduceOp::kMin) == (request.prescale >= 0);
  if constexpr (Limits::has_infinity) {
    // A factor that rounds to 0 makes every term 0, but would make a NaN of an infinity.
    using Factor = std::conditional_t<std::is_same_v<T, double>, double, float>;
    if (static_cast<Factor>(request.prescale) == 0) return 0;
    return word_of(is_highest ? Limits::infinity() : -Limits::infinity());
  } else {
    return word_of(is_highest ? Limits::max() : Limits::min());
  }
}

/// The word that a joined rank fills a tensor with, so that the request's result does not change.
std::uint64_t identity_of(const Request& request, DType dtype) {
  const ReduceOp op = request.op;
  if (op == ReduceOp::kBitwiseAnd) return dtype == DType::kBool ? word_of(true) : UINT64_MAX;
  const bool sums = op != ReduceOp::kMin && op != ReduceOp::kMax && op != ReduceOp::kProduct;
  if (!reduces(request.kind) || sums) return 0;
  switch (dtype) {
    case DType::kBool: return identity_as<bool>(request);
    case DType::kInt8: return identity_as<std::int8_t>(request);
    case DType::kUInt8: return identity_as<std::uint8_t>(request);
    case DType::kInt16: return identity_as<std::int16_t>(request);
    case DType::kUInt16: return identity_as<std::uint16_t>(request);
    case DType::kInt32: return identity_as<std::int32_t>(request);
    case DType::kUInt32: return identity_as<std::uint32_t>(request);
    case DType::kInt64: return identity_as<std::int64_t>(request);
    case DType::kUInt64: return identity_as<std::uint64_t>(request);
    case DType::kFloat16: return identity_as<Eigen::half>(request);
    case DType::kBFloat16: return identity_as<Eigen::bfloat16>(request);
    case DType::kFloat32: return identity_as<float>(request);
    default: return identity_as<double>(request);  // complex numbers are only summed
  }
}

std::size_t padded_bytes_of(const TensorView& tensor) {
  return (bytes_of(tensor) + kCacheLine - 1) / kCacheLine * kCacheLine;
}

/// Points the request's GPU tensors, or its host tensors, at consecutive parts of one block of
/// zeros, and fills those whose identity is not zero.
template <typename AllocateZeros, typename Fill>
void place_tensors(Request& request, bool on_gpu, AllocateZeros allocate_zeros, Fill fill) {
  std::vector<TensorView*> tensors;
  std::size_t size = 0;
  for (Operand& operand : request.operands) {
    if ((operand.device != kHost) != on_gpu) continue;
    tensors.push_back(&operand.input);
    size += padded_bytes_of(operand.input);
  }
  std::byte* next = allocate_zeros(size);
  for (TensorView* tensor : tensors) {
    const std::span part(next, padded_bytes_of(*tensor));
    tensor->data = next;
    next += part.size();
    if (const std::uint64_t word = identity_of(request, tensor->dtype)) fill(part, word);
  }
}

void fill_on_host(std::span<std::byte> part, std::uint64_t word) {
  for (std::size_t at = 0; at < part.size(); at += sizeof word) {
    std::memcpy(&part[at], &word, sizeof word);
  }
}

bool has_rows_for(const RankSet& absent, const Request& request, std::span<const int> ranks) {
  if (has_peers(request)) {
    return std::ranges::any_of(request.operands, [&](const Operand& operand) {
      return absent.contains(operand.peer) && bytes_of(operand.input) != 0;
    });
  }
  const std::vector<std::int64_t> rows =
      rows_per_rank(request, request.operands.front(), ranks.size());
  for (std::size_t group_rank = 0; group_rank < ranks.size(); ++group_rank) {
    if (rows[group_rank] != 0 && absent.contains(ranks[group_rank])) return true;
  }
  return false;
}

}  // namespace

std::shared_ptr<Operation> identity_contribution_for(const Proposal& proposal,
                                                     GpuBinding& binding) {
  auto operation = std::make_shared<Operation>();
  static_cast<Proposal&>(*operation) = proposal;
  Request& request = operation->request = request_of(proposal.signature);
  const auto allocate_on_host = [&](std::size_t size) {
    std::fill_n(operation->identities.reserve(size), size, std::byte{0});
    return operation->identities.data();
  };
  place_tensors(request, false, allocate_on_host, fill_on_host);
  if (has_gpu_tensors(request)) {
    operation->stream_sync = binding.begin_internal_stream_sync();
    StreamSync& sync = *operation->stream_sync;
    place_tensors(
        request, true, [&](std::size_t size) { return sync.allocate_zeros(size); },
        [&](std::span<std::byte> part, std::uint64_t word) { sync.fill(part, word); });
  }
  return operation;
}

Task check_absences(const Operation& operation, std::span<const int> ranks, int rank,
                    ControlChannel& channel, std::string& refusal) {
  const Request& request = operation.request;
  const RankSet& absent = operation.absent;
  const auto joined = [&absent] {
    return fmt::format("{} {} called join()", absent.describe(),
                       absent.size() == 1 ? "has" : "have");
  };
  if (request.kind == Kind::kChangeSets) {
    refusal =
        joined() +
        ", and it takes every rank to add or remove a process set. Do that before or after join()";
  } else if (request.is_captured) {
    refusal = joined() +
              ", and a CUDA graph needs every rank. Replay it equally often on every rank, and run "
              "any extra steps without the graph";
  } else if (request.kind == Kind::kBroadcast && absent.contains(request.root)) {
    refusal = fmt::format(
        "its root, rank {}, has called join() and has nothing to send. Broadcast before or after "
        "join(), or from a rank that has not joined",
        request.root);
  } else if (reduces(request.kind) && request.op == ReduceOp::kProduct && request.prescale != 1) {
    refusal = joined() +
              ", and a Product with a prescale_factor cannot leave a rank out. Multiply the tensor "
              "by the factor before the call";
  } else if (request.has_outputs && (request.kind == Kind::kAllgather ||
                                     (request.kind == Kind::kAlltoall && !has_peers(request)))) {
    refusal =
        joined() +
        ", so a part of the output would not be filled. Make this call before or after join(), or "
        "use hvd.allgather() or hvd.alltoall(), whose result leaves out the ranks that have joined";
  } else if (request.kind == Kind::kAlltoall) {
    Claims senders;
    if (has_rows_for(absent, request, ranks)) senders.add("", "", RankSet(rank));
    co_await channel.exchange(senders);
    if (senders.by_key.empty()) co_return;
    refusal = fmt::format("{}, so rows from {} would be lost. Give a joined rank a split of 0",
                          joined(), senders.by_key.begin()->second.begin()->second.describe());
  }
}

}  // namespace roundel
