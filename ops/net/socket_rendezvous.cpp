#include "ops/net/socket_rendezvous.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <list>
#include <system_error>
#include <thread>

#include "ops/membership.hpp"

namespace roundel::net {
namespace {

[[noreturn]] void fail_to_meet(std::string_view call) {
  const int code = errno;
  throw CollectiveError(fmt::format(
      "the ranks cannot connect to each other, because {} on a Unix socket failed: {}{}", call,
      std::generic_category().message(code),
      code == EMFILE       ? ". Each rank needs a socket for every other rank, so raise `ulimit -n`"
      : code == EADDRINUSE ? ". Another process has called init() as this rank"
                           : ""));
}

Socket open_socket() {
  const int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (descriptor < 0) fail_to_meet("socket()");
  return Socket(descriptor);
}

bool is_of_our_user(const Socket& connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool has_hung_up(const Socket& connection) {
  pollfd watched{connection.get(), POLLRDHUP, 0};
  return poll(&watched, 1, 0) > 0;
}

/// One rendezvous, as the member with rank `own` sees it.
class Meeting {
 public:
  Meeting(std::size_t id, std::size_t own, std::size_t size)
      : connections(size), id_(id), own_(own) {
    if (call_with_address(bind, listener_, own) != 0) fail_to_meet("bind()");
    if (listen(listener_.get(), SOMAXCONN) != 0) fail_to_meet("listen()");
  }

  /// Makes the connections that can be made without waiting, and returns whether that is all.
  bool advance() {
    for (std::size_t lower = 0; lower < own_; ++lower) {
      if (!connections[lower]) try_to_connect(lower);
    }
    accept_all();
    unnamed_.remove_if([this](Socket& connection) { return read_rank(connection); });
    return std::ranges::count(connections, nullptr) == 1;
  }

  Connections connections;

 private:
  int call_with_address(int (*call)(int, const sockaddr*, socklen_t), const Socket& socket,
                        std::size_t rank) const {
    sockaddr_un address{AF_UNIX, {}};
    const char* const end = fmt::format_to(address.sun_path + 1, "roundel-{:016x}-{}", id_, rank);
    const std::size_t size = offsetof(sockaddr_un, sun_path) + (end - address.sun_path);
    return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                static_cast<socklen_t>(size));
  }

  void try_to_connect(std::size_t rank) {
    Socket connection = open_socket();
    if (call_with_address(::connect, connection, rank) != 0) {
      if (errno == ECONNREFUSED || errno == EAGAIN) return;
      fail_to_meet("connect()");
    }
    if (!is_of_our_user(connection)) {
      throw CollectiveError(
          fmt::format("the socket of rank {} belongs to another user; without MPI, all ranks must "
                      "run as the same user",
                      rank));
    }
    if (send(connection.get(), &own_, sizeof own_, MSG_NOSIGNAL) < 0) return;
    connections[rank] = std::make_shared<const Socket>(std::move(connection));
  }

  void accept_all() {
    for (;;) {
      Socket connection(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (connection.get() < 0 && errno == EAGAIN) return;
      if (connection.get() < 0) fail_to_meet("accept()");
      if (is_of_our_user(connection)) unnamed_.push_back(std::move(connection));
    }
  }

  /// Files a connection under the rank that it begins with. Returns false if that is yet to come.
  bool read_rank(Socket& connection) {
    std::size_t rank = 0;
    const ssize_t size = recv(connection.get(), &rank, sizeof rank, 0);
    if (size < 0 && errno == EAGAIN) return false;
    if (size == sizeof rank && rank > own_ && rank < connections.size()) {
      connections[rank] = std::make_shared<const Socket>(std::move(connection));
    }
    return true;
  }

  std::size_t id_;
  std::size_t own_;
  Socket listener_ = open_socket();
  std::list<Socket> unnamed_;
};

}  // namespace

Connections SocketRendezvous::meet(const std::vector<int>& members,
                                   const std::function<void()>& check_interrupt) {
  if (members.size() == 1) return {nullptr};
  const std::string name = fmt::format("{} {} {}", geteuid(), job_, fmt::join(members, ","));
  const auto own = std::ranges::find(members, world_rank_) - members.begin();
  Meeting meeting(std::hash<std::string>()(name), static_cast<std::size_t>(own), members.size());
  const auto refuse_if_one_has_exited = [&] {
    for (std::size_t rank = 0; rank < members.size(); ++rank) {
      const auto old = latest_.find(members[rank]);
      if (meeting.connections[rank] || old == latest_.end() || !has_hung_up(*old->second)) continue;
      // A member that has finished this meeting hangs up too, but has connected before that.
      meeting.advance();
      if (!meeting.connections[rank])
        throw CannotStartAgain(fmt::format("rank {} has exited", members[rank]));
    }
  };
  while (!meeting.advance()) {
    refuse_if_one_has_exited();
    if (check_interrupt) check_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  for (std::size_t rank = 0; rank < members.size(); ++rank) {
    if (meeting.connections[rank]) latest_[members[rank]] = meeting.connections[rank];
  }
  return std::move(meeting.connections);
}

}  // namespace roundel::net
