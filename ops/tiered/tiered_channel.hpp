#pragma once

#include "ops/shm/shm_channel.hpp"

namespace roundel::tiered {

/// Values are merged within each host, then among the hosts' leaders, who tell their hosts.
/// Channel's threading rule applies.
class TieredChannel final : public ControlChannel {
 public:
  /// `leaders` is null on all but the first member of a host.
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
