// A group of ranks that exchange messages under one tag.
#pragma once

#include <algorithm>

#include "ops/task.hpp"
#include "ops/transport.hpp"

namespace roundel::net {

/// Sends and receives that are waited for together. Transport's threading rule applies.
class Transfers {
 public:
  /// The transfer's data must stay valid until finish() has been awaited.
  void add(std::unique_ptr<Transfer> transfer) { in_flight_.push_back(std::move(transfer)); }

  /// Whether all have finished, like MPI_Testall.
  bool finished() {
    while (!in_flight_.empty() && in_flight_.back()->finished()) in_flight_.pop_back();
    return in_flight_.empty();
  }
  /// Returns an awaitable that waits for all, like MPI_Waitall.
  auto finish() {
    return until([this] { return finished(); });
  }

 private:
  std::vector<std::unique_ptr<Transfer>> in_flight_;
};

/// A view of a Transport that addresses peers by group rank. Transport's threading rule applies.
///
/// Post a step's sends before its receives. Large messages use MPI's rendezvous protocol: the
/// sender sends a request-to-send, and data flows only once the receiver has replied clear-to-send.
/// If receives came first, a peer could start sending data before it had seen our request. Its
/// reply would then queue behind that data, and the two directions of a link would take turns.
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

  [[nodiscard]] std::unique_ptr<Transfer> send(std::size_t to,
                                               std::span<const std::byte> data) const {
    return transport_->send(ranks_[to], tag_, data);
  }
  [[nodiscard]] std::unique_ptr<Transfer> receive(std::size_t from,
                                                  std::span<std::byte> data) const {
    return transport_->receive(ranks_[from], tag_, data);
  }
  [[nodiscard]] std::optional<std::size_t> probe(std::size_t from) const {
    return transport_->probe(ranks_[from], tag_);
  }

 private:
  Transport* transport_;
  std::vector<int> ranks_;
  std::size_t group_rank_;
  int tag_;
};

/// Sends the first rank's `data` straight to each of the others. Unlike a broadcast, it needs them
/// to agree only on who is first.
inline Task tell_each(const Peers& peers, std::span<std::byte> data) {
  Transfers transfers;
  if (peers.group_rank() != 0) transfers.add(peers.receive(0, data));
  for (std::size_t other = 1; peers.group_rank() == 0 && other < peers.group_size(); ++other) {
    transfers.add(peers.send(other, data));
  }
  co_await transfers.finish();
}

}  // namespace roundel::net
