// The launcher's TCP listener, and the call by which a supervisor or a sweep's worker connects to
// it.
#pragma once

#include <list>

#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// Accepts connections and authenticates them. Anyone may connect, but nothing that a client sends
/// is decoded until it has sent the secret.
class Listener {
 public:
  /// Takes over the connection of a client that has sent the secret and its Hello.
  using Admit = std::function<void(Connection, const Hello&)>;

  /// How many unauthenticated connections are kept beyond the expected clients. If more arrive, the
  /// oldest is closed.
  static constexpr std::size_t kMostStrangers = 32;

  /// The most connections that a listener holds at once, if it expects `expected` clients.
  static constexpr std::size_t room_for(std::size_t expected) {
    return expected + kMostStrangers + 1;
  }

  /// For a job on this host alone it listens on loopback only. At most `expected` clients are to
  /// come. While it holds `room` connections, further ones wait in the kernel's backlog.
  Listener(const Options& options, bool is_local, std::size_t expected, std::size_t room);

  [[nodiscard]] const ConnectInfo& connect_info() const { return connect_info_; }
  /// Adds the sockets to `poll`. `admit` must outlive the call of poll.wait_until(). Returns the
  /// latest time at which to call this again.
  Time watch(Poll& poll, const Admit& admit);

 private:
  /// A connection that has not yet been admitted.
  struct Client {
    Connection connection;
    Time accepted_at = now();
    bool knows_secret = false;
  };

  void accept_clients();
  void read_from(Client& client, const Admit& admit);

  Descriptor socket_;
  ConnectInfo connect_info_;
  std::size_t expected_;  // and not yet admitted
  std::size_t room_;
  std::list<Client> clients_;  // oldest first
};

/// Connects to a Listener, checks its greeting, and sends the secret. Throws LaunchError if no
/// address answers.
Connection connect_to_launcher(const ConnectInfo& connect_info);

}  // namespace roundel::launcher
