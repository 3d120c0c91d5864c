#include "launcher/job/listener.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "launcher/errors.hpp"
#include "launcher/system/network.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kLongestToken = 64;
/// When the listener is full, a client that has not authenticated within this time is dropped to
/// make room. It allows for a busy host, and is shorter than the timeout of connect_to_launcher().
constexpr std::chrono::seconds kTimeToAuthenticate{20};

/// Compares in constant time, so that the timing does not show where the two differ.
bool is_secret(std::string_view given, std::string_view secret) {
  if (given.size() != secret.size()) return false;
  int difference = 0;
  for (std::size_t at = 0; at < secret.size(); ++at) difference |= given[at] ^ secret[at];
  return difference == 0;
}

/// A client's connection to one of the listener's addresses, until it has been greeted.
struct ConnectAttempt {
  Connection connection;
  bool has_knocked = false;

  /// Call this when the socket is ready. Returns whether `greeting` has come. It closes the
  /// connection if that has failed, or something else has come.
  bool advance(std::string_view greeting) {
    connection.read();
    const std::optional<Message> first = connection.next(kLongestToken);
    if (first && first->body == greeting) return true;
    if (first || connection.has_ended()) connection = {};
    if (!std::exchange(has_knocked, true)) connection.send(MessageKind::kKnock, {});
    return false;
  }
};

}  // namespace

Listener::Listener(const Options& options, bool is_local, std::size_t expected, std::size_t room)
    : socket_(listen_on(is_local, is_local ? 0 : options.control_port)),
      connect_info_{random_token(), random_token(), port_of(socket_),
                    is_local ? Words{kLoopback} : own_addresses(options.interfaces)},
      expected_(expected),
      room_(room) {}

Time Listener::watch(Poll& poll, const Admit& admit) {
  clients_.remove_if([](const Client& client) {
    return !client.connection.is_open() || client.connection.has_ended();
  });
  while (clients_.size() > expected_ + kMostStrangers) clients_.pop_front();
  for (Client& client : clients_) {
    poll.on(client.connection.socket().get(),
            [this, &client, &admit] { read_from(client, admit); });
  }
  if (clients_.size() >= room_) {
    const Time expiry = clients_.front().accepted_at + kTimeToAuthenticate;
    if (now() < expiry) return expiry;
  }
  poll.on(socket_.get(), [this] { accept_clients(); });
  return kNever;
}

void Listener::accept_clients() {
  // If the listener is full, watch() calls this only once the oldest client has timed out.
  if (clients_.size() >= room_) clients_.pop_front();
  // Accept no more than there is room for, so that a flood of strangers cannot push out our own
  // clients before they have been read.
  while (clients_.size() < std::min(room_, room_for(expected_))) {
    Descriptor socket = accept_from(socket_);
    if (!socket.is_open()) {
      if (errno == EMFILE && !clients_.empty()) clients_.front().connection = {};
      return;
    }
    clients_.push_back({Connection(std::move(socket))});
    clients_.back().connection.send(MessageKind::kGreeting, connect_info_.greeting);
  }
}

void Listener::read_from(Client& client, const Admit& admit) {
  Connection& connection = client.connection;
  connection.read();
  while (!client.knows_secret && connection.is_open()) {
    const std::optional<Message> message = connection.next(kLongestToken);
    if (!message) return;
    if (message->kind == MessageKind::kKnock) continue;
    client.knows_secret = is_secret(message->body, connect_info_.secret);
    if (!client.knows_secret) connection = {};
  }
  if (const std::optional<Message> hello = connection.next()) {
    if (expected_ > 0) --expected_;
    admit(std::exchange(connection, {}), Hello::decode(hello->body));
  }
}

Connection connect_to_launcher(const ConnectInfo& connect_info) {
  using namespace std::chrono_literals;
  // An address on a network that this host is not on may never answer, so the attempts overlap.
  constexpr auto kHeadStart = 200ms;
  const Time deadline = now() + 30s;
  std::list<ConnectAttempt> attempts;
  Connection greeted;
  auto address = connect_info.addresses.begin();
  for (Time next = now(); !greeted.is_open() && now() < deadline;) {
    attempts.remove_if([](const ConnectAttempt& one) { return !one.connection.is_open(); });
    const bool has_more = address != connect_info.addresses.end();
    if (has_more && (attempts.empty() || now() >= next)) {
      attempts.push_back({Connection(start_connecting(*address++, connect_info.port))});
      next = now() + kHeadStart;
      continue;
    }
    if (attempts.empty()) break;
    Poll poll;
    for (ConnectAttempt& attempt : attempts) {
      const auto advance = [&] {
        if (attempt.advance(connect_info.greeting)) greeted = std::move(attempt.connection);
      };
      poll.on(attempt.connection.socket().get(), advance, attempt.has_knocked ? POLLIN : POLLOUT);
    }
    poll.wait_until(has_more ? next : deadline);
  }
  if (!greeted.is_open()) {
    throw LaunchError(fmt::format(
        "{} cannot reach `roundel run` on port {} of {}. If a firewall is in between, name a port "
        "that it lets through with --control-port, or start the job from one of its own hosts",
        own_host_name(), connect_info.port, fmt::join(connect_info.addresses, ", ")));
  }
  greeted.send(MessageKind::kSecret, connect_info.secret);
  return greeted;
}

}  // namespace roundel::launcher
