#include "runtime/execution/zero_contribution.hpp"

#include <fmt/format.h>

#include "runtime/execution/executor.hpp"
#include "runtime/negotiation/signature.hpp"

namespace roundel {
namespace {

/// Points the request's GPU tensors, or its host tensors, at consecutive parts of one block of
/// zeros.
template <typename AllocateZeros>
void place_tensors(Request& request, bool on_gpu, AllocateZeros allocate_zeros) {
  std::vector<std::pair<TensorView*, std::size_t>> offsets;
  std::size_t size = 0;
  for (Operand& operand : request.operands) {
    if ((operand.device != kHost) != on_gpu) continue;
    offsets.emplace_back(&operand.input, size);
    size += (bytes_of(operand.input) + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  std::byte* const zeros = allocate_zeros(size);
  for (const auto& [tensor, offset] : offsets) tensor->data = zeros + offset;
}

bool has_rows_for(const RankSet& absent, const Request& request, std::span<const int> ranks) {
  const std::vector<std::int64_t> rows = rows_per_rank(request, ranks.size());
  for (std::size_t group_rank = 0; group_rank < ranks.size(); ++group_rank) {
    if (rows[group_rank] != 0 && absent.contains(ranks[group_rank])) return true;
  }
  return false;
}

}  // namespace

std::shared_ptr<Operation> zero_contribution_for(const Proposal& proposal, GpuBinding& binding) {
  auto operation = std::make_shared<Operation>();
  static_cast<Proposal&>(*operation) = proposal;
  Request& request = operation->request = request_of(proposal.signature);
  place_tensors(request, false, [&](std::size_t size) {
    std::fill_n(operation->zeros.reserve(size), size, std::byte{0});
    return operation->zeros.data();
  });
  if (has_gpu_tensors(request)) {
    operation->stream_sync = binding.begin_internal_stream_sync();
    place_tensors(request, true,
                  [&](std::size_t size) { return operation->stream_sync->allocate_zeros(size); });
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
    refusal = joined() + ", and it takes every rank to add or remove a process set";
  } else if (request.kind == Kind::kBroadcast && absent.contains(request.root)) {
    refusal = fmt::format(
        "its root, rank {}, has called join() and has nothing to send. Broadcast before or after "
        "join(), or from a rank that is still at work",
        request.root);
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
