#include "launcher/job/relay.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>

#include "common/text.hpp"

namespace roundel::launcher {
namespace {

constexpr int kEveryRank = -1;
constexpr std::size_t kLongestRelayed = sizeof(int) + Connection::kLongestBody;

std::string with_rank(int rank, std::string_view body) {
  std::string bytes(sizeof rank, '\0');
  std::memcpy(bytes.data(), &rank, sizeof rank);
  return bytes.append(body);
}

/// Undoes with_rank().
int take_rank(std::string& body) {
  int rank = 0;
  std::memcpy(&rank, body.data(), sizeof rank);
  body.erase(0, sizeof rank);
  return rank;
}

/// The event loop of the relay's own process.
class RelayLoop {
 public:
  RelayLoop(Connection launcher, ConnectionSet supervisors)
      : launcher_(std::move(launcher)), supervisors_(std::move(supervisors)) {}

  /// An exception ends the process, which must never unwind into the launcher's code.
  [[noreturn]] void run() noexcept {  // NOLINT(bugprone-exception-escape)
    close_other_descriptors();
    const Receive receive = [this](int rank, const Message& message) { pass_up(rank, message); };
    while (!launcher_.has_ended()) {
      Poll poll;
      poll.on(launcher_.socket().get(), [this] { pass_down(); });
      supervisors_.watch(poll, receive);
      poll.wait_until(kNever);
    }
    _exit(0);
  }

 private:
  /// Closes what fork() copied from the launcher. Its sockets, pipes and locks would otherwise stay
  /// open after the launcher has closed them.
  void close_other_descriptors() const {
    std::set<int> kept{launcher_.socket().get()};
    for (const auto& entry : supervisors_.by_rank()) kept.insert(entry.second.socket().get());
    for (const int descriptor : numbers_in("/proc/self/fd")) {
      if (!kept.contains(descriptor)) close(descriptor);
    }
  }

  void pass_down() {
    launcher_.read();
    while (std::optional<Message> message = launcher_.next(kLongestRelayed)) {
      const int rank = take_rank(message->body);
      rank == kEveryRank ? supervisors_.send_to_all(message->kind, message->body)
                         : supervisors_.send(rank, message->kind, message->body);
    }
  }

  /// Forwards a supervisor's message to the launcher. While the socket is full it keeps reading, or
  /// the two would deadlock if the launcher were blocked in a send too.
  void pass_up(int rank, const Message& message) {
    const std::string bytes = framed(message.kind, with_rank(rank, message.body));
    const int socket = launcher_.socket().get();
    for (std::string_view rest = bytes; !rest.empty() && !launcher_.has_ended();) {
      if (const ssize_t size = write(socket, rest.data(), rest.size()); size > 0) {
        rest.remove_prefix(static_cast<std::size_t>(size));
        continue;
      }
      Poll poll;
      poll.on(
          socket, [this] { pass_down(); }, POLLIN | POLLOUT);
      poll.wait_until(kNever);
    }
  }

  Connection launcher_;
  ConnectionSet supervisors_;
};

/// Makes a forked child end with its parent, and ignore the signals of a terminal or a scheduler.
/// The ranks' output and exits must still get through after those.
void live_as_long_as(pid_t parent) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
}

}  // namespace

Relay::Relay(ConnectionSet connections) {
  for (const auto& entry : connections.by_rank()) connected_.insert(entry.first);
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()),
          "socketpair");
  link_ = Connection(Descriptor(ends[0]));
  Connection other_end{Descriptor(ends[1])};
  const pid_t launcher = getpid();
  id_ = checked(fork(), "fork");
  if (id_ != 0) return;
  live_as_long_as(launcher);
  prctl(PR_SET_NAME, "roundel-relay");
  RelayLoop(std::move(other_end), std::move(connections)).run();
}

Relay::~Relay() {
  kill(id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

void Relay::send(int rank, MessageKind kind, std::string_view body) const {
  link_.send(kind, with_rank(rank, body));
}

void Relay::send_to_all(MessageKind kind, std::string_view body) const {
  send(kEveryRank, kind, body);
}

void Relay::watch(Poll& poll, const Receive& receive) {
  if (!link_.has_ended()) poll.on(link_.socket().get(), [this, &receive] { read(receive); });
}

void Relay::read(const Receive& receive) {
  link_.read();
  while (std::optional<Message> message = link_.next(kLongestRelayed)) {
    const int rank = take_rank(message->body);
    if (message->kind == MessageKind::kDisconnected) connected_.erase(rank);
    receive(rank, *message);
  }
  if (!link_.has_ended() || connected_.empty()) return;
  receive(*connected_.begin(),
          {MessageKind::kNote, fmt::format("is cut off: the roundel-relay process that holds the "
                                           "connections of {} (pid {}) was killed",
                                           counted(connected_.size(), "rank"), id_)});
  for (const int rank : connected_) receive(rank, {MessageKind::kDisconnected, {}});
}

}  // namespace roundel::launcher
