// The control channel for ranks that share no memory.
#pragma once

#include "ops/control_channel.hpp"
#include "ops/net/peers.hpp"

namespace roundel::net {

/// A ControlChannel that merges values up a tree and broadcasts the total down it, so that a rank's
/// traffic does not grow with the size of the group. ControlChannel's threading rule applies.
class TreeChannel final : public ControlChannel {
 public:
  explicit TreeChannel(Peers peers);

  Task exchange(Mergeable& value) override;
  bool peer_has_started_round() override;

 private:
  /// Merges the next value from `neighbour`, skipping any wake-up before it.
  Task merge_from(std::size_t neighbour, Mergeable& value);
  /// Sends a wake-up, unless a message from `neighbour` shows that it has begun the round.
  void wake_unless_heard(std::size_t neighbour);

  std::optional<std::size_t> parent_;
  std::vector<std::size_t> children_;
  std::string outgoing_;
  std::string incoming_;
  Peers peers_;
};

}  // namespace roundel::net
