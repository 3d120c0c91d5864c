// The control channel for ranks that share memory.
#pragma once

#include "ops/control_channel.hpp"
#include "ops/shm/lockstep.hpp"

namespace roundel::shm {

/// A ControlChannel in which every rank reads and merges every other rank's value. That takes one
/// barrier, unless a value is longer than a chunk. It may share its Lockstep with a ShmBackend, if
/// rounds and collectives never overlap. What it gives to merge() stays valid until the next of
/// those begins. ControlChannel's threading rule applies.
class ShmChannel final : public ControlChannel {
 public:
  explicit ShmChannel(std::shared_ptr<Lockstep> lockstep);

  Task exchange(Mergeable& value) override { return share(value, true); }
  bool peer_has_started_round() override { return lockstep_->another_is_ahead(); }

  /// Like exchange(), but a rank's value is sent only if it `contributes`.
  Task share(Mergeable& value, bool contributes);

 private:
  std::shared_ptr<Lockstep> lockstep_;
  std::vector<std::string> messages_;  // by group rank; kept for their capacity
};

}  // namespace roundel::shm
