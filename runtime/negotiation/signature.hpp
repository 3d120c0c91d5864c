// Signatures: the bytes that the ranks must agree on about an operation, and the error message for
// when they do not.
#pragma once

#include <optional>

#include "runtime/base/claims.hpp"
#include "runtime/submission/request.hpp"

namespace roundel {

/// Encodes the kind, the arguments, and each tensor's label, dtype, shape and memory layout.
std::string signature_of(const Request& request);

/// Decodes a signature. The request's tensors are row-major and have no data. Where the row
/// counts may differ between ranks, they have no rows. None has an output. Tensors that were on a
/// GPU have device 0.
Request request_of(std::string_view signature);

/// Says how the signatures differ and what each rank sent. Returns nothing if they differ only in
/// the tensors' memory layout, which a row-major copy makes up for. `own` is this rank's request.
std::optional<std::string> explain_disagreement(const RanksByValue& signatures, const Request& own);

}  // namespace roundel
