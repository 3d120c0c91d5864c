// A round is a reduce to the root of the tree, followed by a broadcast from it. Each edge carries
// one value up and one down. Either value may be preceded by one *wake-up*, an empty message which
// tells an idle neighbour that a round has begun. A round consumes all of its messages, so rounds
// need no sequence numbers.
#include "ops/net/tree_channel.hpp"

namespace roundel::net {
namespace {

constexpr std::size_t kFanOut = 8;

}  // namespace

TreeChannel::TreeChannel(Peers peers) : peers_(std::move(peers)) {
  const std::size_t me = peers_.group_rank();
  if (me != 0) parent_ = (me - 1) / kFanOut;
  const std::size_t end = std::min(peers_.group_size(), (me + 1) * kFanOut + 1);
  for (std::size_t child = me * kFanOut + 1; child < end; ++child) children_.push_back(child);
}

bool TreeChannel::peer_has_started_round() {
  const auto has_sent = [this](std::size_t group_rank) {
    return peers_.probe(group_rank).has_value();
  };
  return (parent_ && has_sent(*parent_)) ||
         std::any_of(children_.begin(), children_.end(), has_sent);
}

Task TreeChannel::exchange(Mergeable& value) {
  // A leaf sends its value at once, which itself wakes the parent.
  if (parent_ && !children_.empty()) wake_unless_heard(*parent_);
  for (const std::size_t child : children_) wake_unless_heard(child);
  for (const std::size_t child : children_) co_await merge_from(child, value);

  const auto encode = [&] {
    outgoing_.clear();
    value.encode(outgoing_);
    return std::as_bytes(std::span(outgoing_));
  };
  if (parent_) {
    peers_.send(*parent_, encode());
    co_await merge_from(*parent_, value);
    co_await peers_.finish();
  }
  if (children_.empty()) co_return;
  const std::span<const std::byte> total = encode();
  for (const std::size_t child : children_) peers_.send(child, total);
  co_await peers_.finish();
}

Task TreeChannel::merge_from(std::size_t neighbour, Mergeable& value) {
  std::optional<std::size_t> size;
  do {
    co_await until([&] { return (size = peers_.probe(neighbour)).has_value(); });
    incoming_.resize(size.value_or(0));
    peers_.receive(neighbour, std::as_writable_bytes(std::span(incoming_)));
    co_await peers_.finish_receives();
  } while (incoming_.empty());
  value.merge(incoming_);
}

void TreeChannel::wake_unless_heard(std::size_t neighbour) {
  if (!peers_.probe(neighbour)) peers_.send(neighbour, {});
}

}  // namespace roundel::net
