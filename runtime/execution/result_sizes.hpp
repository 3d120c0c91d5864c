// The sizes of the blocks of an allgather, alltoall or reducescatter.
#pragma once

#include "ops/backend.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// How many rows of an alltoall's or a reducescatter's input go to each group rank. The operand has
/// no peer.
std::vector<std::int64_t> rows_per_rank(const Request& request, const Operand& operand,
                                        std::size_t group_size);

/// Settles the sizes that the signature leaves out, so that they can change without a cache miss.
/// It is collective. Without outputs, it fills in everything in `operation.result` but the data.
/// In an alltoall by peer, it checks that each output fits what its peer sends; if one does not,
/// every member gets the same reason in the request's `misfit`. Other operations exchange nothing.
Task shape_result(Backend& host, Operation& operation, std::size_t group_rank,
                  std::size_t group_size);

}  // namespace roundel
