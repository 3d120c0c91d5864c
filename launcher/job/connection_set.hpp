// The connections to supervisors that one process holds: the launcher, or one of its relays.
#pragma once

#include <map>

#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// Takes a message from the supervisor of a rank. The last for each rank is kDisconnected.
using Receive = std::function<void(int rank, const Message&)>;

/// Connections by rank. A socket stays open after its supervisor has finished sending, since
/// closing it would tell the supervisor that the whole job is over.
class ConnectionSet {
 public:
  void add(int rank, Connection connection) { by_rank_.emplace(rank, std::move(connection)); }
  [[nodiscard]] const std::map<int, Connection>& by_rank() const { return by_rank_; }

  void send(int rank, MessageKind kind, std::string_view body) const;
  /// Skips the connections that have ended.
  void send_to_all(MessageKind kind, std::string_view body) const;
  /// Adds the sockets to `poll`. `receive` must outlive the call of poll.wait_until().
  void watch(Poll& poll, const Receive& receive);

 private:
  std::map<int, Connection> by_rank_;
};

}  // namespace roundel::launcher
