#include "runtime/execution/results.hpp"

#include <numeric>

namespace roundel {
namespace {

/// Makes a block of each number, so that a back end can exchange the numbers themselves.
std::vector<ByteList> cells_of(std::vector<std::int64_t>& numbers) {
  return blocks_of(numbers.data(), std::vector<std::int64_t>(numbers.size(), 1),
                   sizeof(std::int64_t));
}

}  // namespace

std::vector<std::int64_t> rows_for_members(const Request& request, std::size_t group_size) {
  if (request.splits) return *request.splits;
  const auto rows = static_cast<std::size_t>(request.operands.front().input.shape.front());
  std::vector<std::int64_t> shares(group_size);
  for (std::size_t group_rank = 0; group_rank < group_size; ++group_rank) {
    shares[group_rank] = static_cast<std::int64_t>(share_of(rows, group_size, group_rank));
  }
  return shares;
}

std::vector<ByteList> blocks_of(void* data, std::span<const std::int64_t> rows,
                                std::size_t row_bytes) {
  std::vector<ByteList> blocks;
  auto* next = static_cast<std::byte*>(data);
  for (const std::int64_t count : rows) {
    blocks.emplace_back(next, static_cast<std::size_t>(count) * row_bytes);
    next += blocks.back().size();
  }
  return blocks;
}

Task shape_result(Backend& host, Operation& operation, std::size_t group_rank,
                  std::size_t group_size) {
  const Request& request = operation.request;
  const TensorView& input = request.operands.front().input;
  Result& result = operation.result;
  std::vector<std::int64_t> rows_to = rows_for_members(request, group_size);
  result.shape = input.shape;
  if (request.kind == Kind::kReducescatter) {
    result.shape.front() = rows_to[group_rank];
  } else {
    result.rows_from.assign(group_size, input.shape.front());
    const std::vector<ByteList> counts_in = cells_of(result.rows_from);
    if (request.kind == Kind::kAllgather) {
      co_await host.allgather(counts_in[group_rank], counts_in);
    } else {
      const std::vector<ByteList> counts_out = cells_of(rows_to);
      co_await host.alltoall(counts_out, counts_in);
    }
    result.shape.front() = std::reduce(result.rows_from.begin(), result.rows_from.end());
  }
  result.size = count_of(result.shape) * size_of(input.dtype);
}

}  // namespace roundel
