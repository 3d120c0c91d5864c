#include "launcher/job/lobby.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "launcher/errors.hpp"
#include "launcher/system/network.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kLongestToken = 64;

/// Takes the same time wherever they differ.
bool is_secret(std::string_view given, std::string_view secret) {
  if (given.size() != secret.size()) return false;
  int difference = 0;
  for (std::size_t at = 0; at < secret.size(); ++at) difference |= given[at] ^ secret[at];
  return difference == 0;
}

}  // namespace

Lobby::Lobby(const Options& options, bool is_local)
    : listener_(listen_on(is_local, is_local ? 0 : options.control_port)),
      invitation_{random_token(), random_token(), port_of(listener_),
                  is_local ? Words{kLoopback} : own_addresses(options.interfaces)} {}

void Lobby::watch(Poll& poll, const Admit& admit) {
  callers_.remove_if([](const Caller& caller) {
    return !caller.connection.is_open() || caller.connection.has_ended();
  });
  for (Caller& caller : callers_) {
    poll.on(caller.connection.socket().get(), [this, &caller, &admit] { hear(caller, admit); });
  }
  poll.on(listener_.get(), [this] { accept_callers(); });
}

void Lobby::accept_callers() {
  for (Descriptor socket; (socket = accept_from(listener_)).is_open();) {
    callers_.push_back({Connection(std::move(socket))});
    callers_.back().connection.send(MessageKind::kGreeting, invitation_.greeting);
  }
}

void Lobby::hear(Caller& caller, const Admit& admit) const {
  Connection& connection = caller.connection;
  connection.read();
  if (!caller.knows_secret) {
    const std::optional<Message> first = connection.next(kLongestToken);
    if (!first) return;
    caller.knows_secret = is_secret(first->body, invitation_.secret);
    if (!caller.knows_secret) connection = {};
  }
  if (const std::optional<Message> second = connection.next()) {
    admit(std::exchange(connection, {}), Hello::decode(second->body));
  }
}

Connection call_launcher(const Invitation& invitation) {
  using namespace std::chrono_literals;
  // An address on a network that this host is not on may never answer, so the attempts overlap.
  constexpr auto kHeadStart = 200ms;
  const Time deadline = now() + 30s;
  std::list<Connection> attempts;
  Connection greeted;
  auto address = invitation.addresses.begin();
  for (Time next = now(); !greeted.is_open() && now() < deadline;) {
    attempts.remove_if([](const Connection& one) { return !one.is_open() || one.has_ended(); });
    const bool has_more = address != invitation.addresses.end();
    if (has_more && (attempts.empty() || now() >= next)) {
      attempts.emplace_back(start_connecting(*address++, invitation.port));
      next = now() + kHeadStart;
      continue;
    }
    if (attempts.empty()) break;
    Poll poll;
    for (Connection& attempt : attempts) {
      poll.on(attempt.socket().get(), [&] {
        attempt.read();
        const std::optional<Message> first = attempt.next(kLongestToken);
        if (first && first->body == invitation.greeting) greeted = std::move(attempt);
        if (first) attempt = {};
      });
    }
    poll.wait_until(has_more ? next : deadline);
  }
  if (!greeted.is_open()) {
    throw LaunchError(fmt::format(
        "{} cannot reach `roundel run` on port {} of {}. If a firewall is in between, name a port "
        "that it lets through with --control-port, or start the job from one of its own hosts",
        own_host_name(), invitation.port, fmt::join(invitation.addresses, ", ")));
  }
  greeted.send(MessageKind::kSecret, invitation.secret);
  return greeted;
}

}  // namespace roundel::launcher
