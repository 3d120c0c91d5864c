// The base of test transports that carry only out-of-band messages.
#pragma once

#include <stdexcept>

#include "ops/transport.hpp"

namespace roundel::test {

/// A Transport that leaves send_oob() and receive_oob() to be written, and has no other messages.
class OobOnlyTransport : public Transport {
 public:
  explicit OobOnlyTransport(int rank) : rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] std::string_view name() const override { return "MPI"; }
  [[nodiscard]] const std::vector<int>& hosts() const override { throw std::logic_error(""); }
  std::unique_ptr<Transfer> send(int /*to*/, int /*tag*/,
                                 std::span<const std::byte> /*data*/) override {
    return {};
  }
  std::unique_ptr<Transfer> receive(int /*from*/, int /*tag*/,
                                    std::span<std::byte> /*data*/) override {
    return {};
  }
  std::optional<std::size_t> probe(int /*from*/, int /*tag*/) override { return {}; }
  void abandon() override {}

 private:
  int rank_;
};

}  // namespace roundel::test
