// A relay is a child process that holds some of a large job's connections. The limit on open files
// is for each process, so with relays the launcher needs one descriptor for hundreds of ranks.
#pragma once

#include <set>

#include "launcher/job/connection_set.hpp"

namespace roundel::launcher {

/// The launcher's handle on a relay. The two exchange the messages of protocol.hpp over a socket
/// pair, with a rank before each body. The relay reads no more from its supervisors while the
/// launcher is behind, so a slow reader of the output holds the ranks back as it does without one.
class Relay {
 public:
  /// Forks the relay, which inherits the connections. It ends with this object or this process, and
  /// its supervisors then see their connections close.
  explicit Relay(ConnectionSet connections);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  /// These do what ConnectionSet's do.
  void send(int rank, MessageKind kind, std::string_view body) const;
  void send_to_all(MessageKind kind, std::string_view body) const;
  void watch(Poll& poll, const Receive& receive);

 private:
  void read(const Receive& receive);

  Connection link_;
  std::set<int> connected_;  // the ranks that have yet to disconnect
  pid_t id_ = 0;
};

}  // namespace roundel::launcher
