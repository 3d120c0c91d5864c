// Finds tensors of one request that share memory in a way that would give a wrong result.
//
// Back ends write chunks while later ones are still unread, and forward what they have written. So
// bytes that two destinations share would be reduced twice or reach other ranks as the wrong block,
// and an input under another tensor's destination would be read too late.
#pragma once

#include "runtime/submission/request.hpp"

namespace roundel {

/// Says which tensors overlap, or returns an empty string. Only dense tensors count, since the
/// others go through a copy.
std::string overlap_in(const Request& request);

}  // namespace roundel
