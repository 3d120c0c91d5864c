// The interface through which ranks agree on something.
#pragma once

#include <string>
#include <string_view>

#include "ops/task.hpp"

namespace roundel {

/// A value that can take in another of its kind. Merging must be associative, commutative and
/// idempotent, so that a channel may merge in any order, and merge a total into one of its parts.
class Mergeable {
 public:
  virtual ~Mergeable() = default;
  /// Appends this value, as one byte or more, to `bytes`.
  virtual void encode(std::string& bytes) const = 0;
  virtual void merge(std::string_view encoded) = 0;
};

/// Rounds of merging among a fixed group. One round at a time, from one thread at a time.
class ControlChannel {
 public:
  virtual ~ControlChannel() = default;

  /// Ends once every member has called it, with all their values merged into `value`.
  virtual Task exchange(Mergeable& value) = 0;

  /// Between rounds: whether another member has begun the next one.
  virtual bool peer_has_started_round() = 0;
};

}  // namespace roundel
