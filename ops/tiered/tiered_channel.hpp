// The control channel for a group that spans hosts, with several ranks on at least one of them.
#pragma once

#include "ops/shm/shm_channel.hpp"

namespace roundel::tiered {

/// A hierarchical ControlChannel. Values are merged within each host and then among the hosts'
/// leaders, and each leader broadcasts the total within its host. ControlChannel's threading rule
/// applies.
class TieredChannel final : public ControlChannel {
 public:
  /// `leaders` is null on every rank but a host's leader.
  TieredChannel(std::shared_ptr<shm::Lockstep> host, std::unique_ptr<ControlChannel> leaders)
      : host_(std::move(host)), leaders_(std::move(leaders)) {}

  Task exchange(Mergeable& value) override {
    co_await host_.exchange(value);
    if (leaders_) co_await leaders_->exchange(value);
    co_await host_.share(value, leaders_ != nullptr);
  }

  bool peer_has_started_round() override {
    return host_.peer_has_started_round() || (leaders_ && leaders_->peer_has_started_round());
  }

 private:
  shm::ShmChannel host_;
  std::unique_ptr<ControlChannel> leaders_;
};

}  // namespace roundel::tiered
