#pragma once

#include "ops/control_channel.hpp"
#include "ops/net/peers.hpp"

namespace roundel::net {

/// Values are merged up a tree and the total is passed down, so a member's traffic does not grow
/// with the group. Channel's threading rule applies.
class TreeChannel final : public ControlChannel {
 public:
  explicit TreeChannel(Peers peers);

  Task exchange(Mergeable& value) override;
  bool peer_has_started_round() override;

 private:
  /// Merges the next value from `neighbour`, passing over a summons.
  Task merge_from(std::size_t neighbour, Mergeable& value);
  void wake_unless_heard(std::size_t neighbour);

  std::optional<std::size_t> parent_;
  std::vector<std::size_t> children_;
  std::string outgoing_;
  std::string incoming_;
  Peers peers_;
};

}  // namespace roundel::net
