// The control channel for ranks that share no memory.
#pragma once

#include "ops/control_channel.hpp"
#include "ops/net/peers.hpp"
#include "ops/net/schedule.hpp"

namespace roundel::net {

/// A ControlChannel that merges by recursive doubling, along the tree of schedule.hpp. A round of N
/// ranks takes ceil(log2(N)) hops. ControlChannel's threading rule applies.
class NetChannel final : public ControlChannel {
 public:
  explicit NetChannel(Peers peers);

  Task exchange(Mergeable& value) override;
  bool peer_has_started_round() override;

 private:
  void wake_later_partners();

  Peers peers_;
  Schedule steps_;
  bool was_woken_ = false;
  std::vector<std::string> outgoing_;  // by step
  std::string incoming_;
  Transfers sends_;
  Transfers receive_;
};

}  // namespace roundel::net
