// The sizes of what allgather, alltoall and reducescatter return.
#pragma once

#include "ops/backend.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// The rows that an alltoall or reducescatter has for each member.
std::vector<std::int64_t> rows_for_members(const Request& request, std::size_t group_size);

/// Consecutive blocks of so many rows each.
std::vector<ByteList> blocks_of(void* data, std::span<const std::int64_t> rows,
                                std::size_t row_bytes);

/// Fills in all of the operation's result but its data. Collective: row counts stay out of
/// signatures, so that they can change without costing a cache entry, and are exchanged here.
Task shape_result(Backend& host, Operation& operation, std::size_t group_rank,
                  std::size_t group_size);

}  // namespace roundel
