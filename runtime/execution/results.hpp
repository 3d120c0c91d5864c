// The sizes of what allgather, alltoall and reducescatter return.
#pragma once

#include "ops/backend.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// How many rows of an alltoall's or a reducescatter's input go to each group rank.
std::vector<std::int64_t> rows_for_members(const Request& request, std::size_t group_size);

/// Cuts `data` into consecutive blocks, of rows[i] rows each.
std::vector<ByteList> blocks_of(void* data, std::span<const std::int64_t> rows,
                                std::size_t row_bytes);

/// Fills in everything in `operation.result` but the data. It is collective, because the ranks
/// exchange their row counts here. Those are left out of signatures, so that they can change
/// without a cache miss.
Task shape_result(Backend& host, Operation& operation, std::size_t group_rank,
                  std::size_t group_size);

}  // namespace roundel
