#pragma once

#include <stdexcept>

#include "ops/transport.hpp"

namespace roundel::net {

/// The world of a process that no launcher started. It has nobody to talk to. Immutable.
class LoneTransport final : public Transport {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] const std::vector<int>& hosts() const override { return hosts_; }

  std::unique_ptr<Transfer> send(int /*to*/, int /*tag*/,
                                 std::span<const std::byte> /*data*/) override {
    throw std::logic_error("a lone rank has no peer to send to");
  }
  std::unique_ptr<Transfer> receive(int /*from*/, int /*tag*/,
                                    std::span<std::byte> /*data*/) override {
    throw std::logic_error("a lone rank has no peer to receive from");
  }
  std::optional<std::size_t> probe(int /*from*/, int /*tag*/) override { return std::nullopt; }
  void send_oob(OobQueue /*box*/, int /*to*/, std::string /*text*/) override {}
  std::optional<OobMessage> receive_oob(OobQueue /*box*/) override { return std::nullopt; }
  void abandon() override {}

 private:
  std::vector<int> hosts_{0};
};

}  // namespace roundel::net
