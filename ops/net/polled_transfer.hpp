// The Transfer of a transport that has no requests of its own to wrap.
#pragma once

#include <functional>
#include <utility>

#include "ops/transport.hpp"

namespace roundel::net {

/// A Transfer that has finished once a function has returned true. It is not called after that.
class PolledTransfer final : public Transfer {
 public:
  explicit PolledTransfer(std::function<bool()> test) : test_(std::move(test)) {}
  bool finished() override { return is_finished_ = is_finished_ || test_(); }

 private:
  std::function<bool()> test_;
  bool is_finished_ = false;
};

}  // namespace roundel::net
