#include "launcher/job/connection_set.hpp"

namespace roundel::launcher {

void ConnectionSet::send(int rank, MessageKind kind, std::string_view body) const {
  by_rank_.at(rank).send(kind, body);
}

void ConnectionSet::send_to_all(MessageKind kind, std::string_view body) const {
  for (const auto& [rank, connection] : by_rank_) {
    if (!connection.has_ended()) connection.send(kind, body);
  }
}

void ConnectionSet::watch(Poll& poll, const Receive& receive) {
  for (auto& entry : by_rank_) {
    if (entry.second.has_ended()) continue;
    poll.on(entry.second.socket().get(), [&entry, &receive] {
      auto& [rank, connection] = entry;
      connection.read();
      while (const std::optional<Message> message = connection.next()) receive(rank, *message);
      if (connection.has_ended()) receive(rank, {MessageKind::kDisconnected, {}});
    });
  }
}

}  // namespace roundel::launcher
