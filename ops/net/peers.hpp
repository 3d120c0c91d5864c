// A group of ranks that exchange messages under one tag.
#pragma once

#include <algorithm>

#include "ops/task.hpp"
#include "ops/transport.hpp"

namespace roundel::net {

/// A view of a Transport that addresses peers by group rank, and tracks the transfers in flight.
/// Transport's threading rule applies.
class Peers {
 public:
  /// `ranks` lists the group in order, and includes this rank.
  Peers(Transport& transport, std::vector<int> ranks, int tag)
      : transport_(&transport),
        ranks_(std::move(ranks)),
        group_rank_(static_cast<std::size_t>(
            std::find(ranks_.begin(), ranks_.end(), transport.rank()) - ranks_.begin())),
        tag_(tag) {}

  [[nodiscard]] std::size_t group_rank() const { return group_rank_; }
  [[nodiscard]] std::size_t group_size() const { return ranks_.size(); }

  /// The data must stay valid until finish() has been awaited.
  void send(std::size_t to, std::span<const std::byte> data) {
    sends_.push_back(transport_->send(ranks_[to], tag_, data));
  }
  void receive(std::size_t from, std::span<std::byte> data) {
    receives_.push_back(transport_->receive(ranks_[from], tag_, data));
  }
  std::optional<std::size_t> probe(std::size_t from) {
    return transport_->probe(ranks_[from], tag_);
  }

  /// Returns an awaitable that waits for all receives posted so far.
  auto finish_receives() {
    return until([this] { return drained(receives_); });
  }
  /// Returns an awaitable that waits for all sends and receives posted so far, like MPI_Waitall.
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
