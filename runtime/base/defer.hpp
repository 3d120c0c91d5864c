// Lets backward() stop waiting for its gradients when that wait would be a deadlock.
#pragma once

#include <cstdint>

namespace roundel {

/// When a wait is deferred: that is, returns although its operation is still pending.
enum class Defer : std::uint8_t {
  kNever,
  kWhenAllBlocked,  // in a stalemate: every member waits, and nothing can become ready
  kAsLastResort,    // the same, and no member waits with kWhenAllBlocked
};

}  // namespace roundel
