#pragma once

#include "ops/control_channel.hpp"
#include "ops/shm/lockstep.hpp"

namespace roundel::shm {

/// Every member reads every other's value, in one step unless a value is longer than a chunk.
/// It may share its Lockstep with a ShmBackend, if rounds and collectives take turns.
/// Channel's threading rule applies.
class ShmChannel final : public ControlChannel {
 public:
  explicit ShmChannel(std::shared_ptr<Lockstep> lockstep);

  Task exchange(Mergeable& value) override { return share(value, true); }
  bool peer_has_started_round() override { return lockstep_->another_is_ahead(); }

  /// A round in which only the members that are `speaking` contribute.
  Task share(Mergeable& value, bool speaking);

 private:
  std::shared_ptr<Lockstep> lockstep_;
  std::vector<std::string> messages_;  // by member; kept for their capacity
};

}  // namespace roundel::shm
