// What the ranks must agree on about an operation, and the words for it when they do not.
#pragma once

#include <optional>

#include "runtime/base/claims.hpp"
#include "runtime/submission/request.hpp"

namespace roundel {

std::string signature_of(const Request& request);

/// The way back. Its tensors are row-major and have no data, and no rows where ranks may differ in
/// that. Those on a GPU have device 0.
Request request_of(std::string_view signature);

/// Says how the signatures differ and what each rank sent. Returns nothing if they differ only in
/// how tensors are laid out in memory, which a copy can mend. `own` is this rank's request.
std::optional<std::string> explain_disagreement(const Variants& signatures, const Request& own);

}  // namespace roundel
