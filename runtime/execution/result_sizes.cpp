#include "runtime/execution/result_sizes.hpp"

#include <fmt/format.h>

#include <numeric>

#include "runtime/base/hash.hpp"

namespace roundel {
namespace {

/// Divides the numbers into equal blocks, so that a back end can exchange the numbers themselves.
std::vector<ByteList> as_blocks(std::vector<std::int64_t>& numbers, std::size_t group_size) {
  return ByteList(numbers.data(), std::span(numbers).size_bytes())
      .split(group_size, sizeof(std::int64_t));
}

std::uint64_t hash_of_block(std::size_t from, std::size_t to, std::int64_t count) {
  return scrambled(scrambled(from << 32U | to) + static_cast<std::uint64_t>(count));
}

// A rank knows only what it sends and what it expects. Each adds the hashes of the first and
// subtracts those of the second, so one sum of 8 bytes tells all ranks whether every pair agrees. A
// single wrong count always shows, and several cancel with a chance of 2^-64. Only after a
// difference do the ranks gather all the counts, to name it.
Task check_pairs(Backend& host, Request& request, const RankSet& absent, std::size_t me) {
  const std::size_t size = request.operands.size();
  std::vector<const Operand*> by_rank;
  by_rank.reserve(size);
  for (const Operand& operand : request.operands) by_rank.push_back(&operand);
  std::ranges::sort(by_rank, {}, &Operand::peer);

  std::vector<std::int64_t> own(2 * size);  // the elements sent to each rank, then those expected
  std::uint64_t balance = 0;
  for (std::size_t other = 0; other < size; ++other) {
    own[other] = static_cast<std::int64_t>(count_of(by_rank[other]->input.shape));
    own[size + other] = static_cast<std::int64_t>(count_of(by_rank[other]->destination().shape));
    balance += hash_of_block(me, other, own[other]) - hash_of_block(other, me, own[size + other]);
  }
  const ByteList sum(&balance, sizeof balance);
  const Reduction wrapping{DType::kUInt64, DType::kUInt64};
  co_await host.allreduce(wrapping, sum, sum);
  if (balance == 0) co_return;

  std::vector<std::int64_t> all(size * own.size());
  const std::vector<ByteList> mine = as_blocks(own, 1);
  const std::vector<ByteList> blocks = as_blocks(all, size);
  co_await host.allgather(mine.front(), blocks);
  for (std::size_t from = 0; from < size; ++from) {
    for (std::size_t to = 0; to < size; ++to) {
      const std::int64_t sent = all[from * own.size() + to];
      const std::int64_t expected = all[to * own.size() + size + from];
      if (sent == expected) continue;
      request.misfit =
          fmt::format("rank {} sends {} element(s) to rank {}, whose output is for {}{}",
                      by_rank[from]->peer, sent, by_rank[to]->peer, expected,
                      absent.contains(by_rank[from]->peer) ? "; the sender has called join()" : "");
      co_return;
    }
  }
}

}  // namespace

std::vector<std::int64_t> rows_per_rank(const Request& request, const Operand& operand,
                                        std::size_t group_size) {
  if (request.splits) return *request.splits;
  const auto rows = static_cast<std::size_t>(operand.input.shape.front());
  std::vector<std::int64_t> shares(group_size);
  for (std::size_t group_rank = 0; group_rank < group_size; ++group_rank) {
    shares[group_rank] = static_cast<std::int64_t>(share_of(rows, group_size, group_rank));
  }
  return shares;
}

Task shape_result(Backend& host, Operation& operation, std::size_t group_rank,
                  std::size_t group_size) {
  Request& request = operation.request;
  if (request.has_outputs) {
    if (request.kind == Kind::kAlltoall && has_peers(request) && request.misfit.empty()) {
      co_await check_pairs(host, request, operation.absent, group_rank);
    }
    co_return;
  }
  const Operand& operand = request.operands.front();
  const TensorView& input = operand.input;
  OperationResult& result = operation.result;
  std::vector<std::int64_t> rows_to = rows_per_rank(request, operand, group_size);
  result.shape = input.shape;
  if (request.kind == Kind::kReducescatter) {
    result.shape.front() = rows_to[group_rank];
  } else {
    result.rows_from.assign(group_size, input.shape.front());
    const std::vector<ByteList> counts_in = as_blocks(result.rows_from, group_size);
    if (request.kind == Kind::kAllgather) {
      co_await host.allgather(counts_in[group_rank], counts_in);
    } else {
      const std::vector<ByteList> counts_out = as_blocks(rows_to, group_size);
      co_await host.alltoall(counts_out, counts_in);
    }
    result.shape.front() = std::reduce(result.rows_from.begin(), result.rows_from.end());
  }
  result.size = count_of(result.shape) * size_of(input.dtype);
}

}  // namespace roundel
