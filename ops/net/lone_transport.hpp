// The Transport of a job that has one process and no MPI.
#pragma once

#include <stdexcept>

#include "ops/transport.hpp"

namespace roundel::net {

/// A Transport with one rank and no peers, for a process that no launcher started. Immutable.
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
  void send_oob(OobQueue /*queue*/, int /*to*/, std::string /*text*/) override {}
  std::optional<OobMessage> receive_oob(OobQueue /*queue*/) override { return std::nullopt; }
  void abandon() override {}

 private:
  std::vector<int> hosts_{0};
};

}  // namespace roundel::net
