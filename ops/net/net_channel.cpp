// In each step a rank sends what it has merged so far to the other half of its node, and merges
// what it gets from there. A value may be preceded by one *wake-up*, an empty message which tells
// an idle rank that a round has begun. A round consumes all of its messages, so rounds need no
// sequence numbers.
#include "ops/net/net_channel.hpp"

namespace roundel::net {

NetChannel::NetChannel(Peers peers)
    : peers_(std::move(peers)),
      steps_(joining_steps(peers_.group_size(), peers_.group_rank(), 0)),
      outgoing_(steps_.size()) {}

bool NetChannel::peer_has_started_round() {
  return was_woken_ = std::ranges::any_of(steps_, [this](const Step& step) {
           return peers_.probe(step.receives.front().peer).has_value();
         });
}

Task NetChannel::exchange(Mergeable& value) {
  if (std::exchange(was_woken_, false)) wake_later_partners();
  for (std::size_t index = 0; index < steps_.size(); ++index) {
    std::string& own = outgoing_[index];
    own.clear();
    value.encode(own);
    for (const Step::Message& message : steps_[index].sends) {
      sends_.add(peers_.send(message.peer, std::as_bytes(std::span(own))));
    }
    const std::size_t from = steps_[index].receives.front().peer;
    do {
      std::optional<std::size_t> size;
      co_await until([&] { return (size = peers_.probe(from)).has_value(); });
      incoming_.resize(size.value_or(0));
      receive_.add(peers_.receive(from, std::as_writable_bytes(std::span(incoming_))));
      if (!receive_.finished()) co_await receive_.finish();
    } while (incoming_.empty());
    value.merge(incoming_);
  }
  if (!sends_.finished()) co_await sends_.finish();
}

// Wakes the partners of the later steps at once. If only the values woke them, idle ranks would
// wake one level of the tree after another, and each level would then have to start from its first
// step. A rank that enters a round with news of its own is awake already.
void NetChannel::wake_later_partners() {
  for (std::size_t index = 1; index < steps_.size(); ++index) {
    for (const Step::Message& message : steps_[index].sends) {
      if (!peers_.probe(message.peer)) sends_.add(peers_.send(message.peer, {}));
    }
  }
}

}  // namespace roundel::net
