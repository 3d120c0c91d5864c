#pragma once

#include "ops/shm/shm_channel.hpp"

namespace roundel::tiered {

/// Values are merged within each host, then among the hosts' leaders, who tell their hosts.
/// Channel's threading rule applies.
class TieredChannel final : public Channel {
 public:
  /// `leaders` is null on all but the first member of a host.
  TieredChannel(std::shared_ptr<shm::Lockstep> host, std::unique_ptr<Channel> leaders)
      : host_(std::move(host)), leaders_(std::move(leaders)) {}

  Task exchange(Mergeable& value) override {
    co_await host_.exchange(value);
    if (leaders_) co_await leaders_->exchange(value);
    co_await host_.share(value, leaders_ != nullptr);
  }

  bool summoned() override { return host_.summoned() || (leaders_ && leaders_->summoned()); }

 private:
  shm::ShmChannel host_;
  std::unique_ptr<Channel> leaders_;
};

}  // namespace roundel::tiered
