// The control plane: the interface through which ranks negotiate.
#pragma once

#include <string>
#include <string_view>

#include "ops/task.hpp"

namespace roundel {

/// A value that can be serialised, and merged with another of its type. Merging must be associative
/// and commutative, so that each rank may merge in an order of its own. Merging a total into one of
/// its parts must give that total.
class Mergeable {
 public:
  virtual ~Mergeable() = default;
  /// Appends this value, as one byte or more, to `bytes`.
  virtual void encode(std::string& bytes) const = 0;
  virtual void merge(std::string_view encoded) = 0;
};

/// An allreduce of Mergeable values among a fixed group. Each exchange is one round. One round at a
/// time, from one thread at a time.
class ControlChannel {
 public:
  virtual ~ControlChannel() = default;

  /// Ends once every rank has called it, with all their values merged into `value`.
  virtual Task exchange(Mergeable& value) = 0;

  /// Whether another rank has begun the next round. Call it only between rounds.
  virtual bool peer_has_started_round() = 0;
};

}  // namespace roundel
