// A group of ranks that exchange messages under one tag.
#pragma once

#include <algorithm>

#include "ops/task.hpp"
#include "ops/transport.hpp"

namespace roundel::net {

/// Addresses ranks by their place in the group, and keeps the transfers that are under way.
/// Transport's threading rule applies.
class Peers {
 public:
  /// `ranks` includes the transport's own.
  Peers(Transport& transport, std::vector<int> ranks, int tag)
      : transport_(&transport),
        ranks_(std::move(ranks)),
        group_rank_(static_cast<std::size_t>(
            std::find(ranks_.begin(), ranks_.end(), transport.rank()) - ranks_.begin())),
        tag_(tag) {}

  [[nodiscard]] std::size_t group_rank() const { return group_rank_; }
  [[nodiscard]] std::size_t group_size() const { return ranks_.size(); }

  /// The data must stay until finish() has been awaited.
  void send(std::size_t to, std::span<const std::byte> data) {
    sends_.push_back(transport_->send(ranks_[to], tag_, data));
  }
  void receive(std::size_t from, std::span<std::byte> data) {
    receives_.push_back(transport_->receive(ranks_[from], tag_, data));
  }
  std::optional<std::size_t> probe(std::size_t from) {
    return transport_->probe(ranks_[from], tag_);
  }

  /// Await the result for every receive so far to end.
  auto finish_receives() {
    return until([this] { return drained(receives_); });
  }
  /// Await the result for every send and receive so far to end.
  auto finish() {
    return until([this] { return drained(receives_) && drained(sends_); });
  }

 private:
  using Transfers = std::vector<std::unique_ptr<Transfer>>;

  static bool drained(Transfers& transfers) {
    while (!transfers.empty() && transfers.back()->finished()) transfers.pop_back();
    return transfers.empty();
  }

  Transport* transport_;
  std::vector<int> ranks_;
  std::size_t group_rank_;
  int tag_;
  Transfers sends_;
  Transfers receives_;
};

}  // namespace roundel::net
