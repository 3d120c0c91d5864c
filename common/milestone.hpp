// The milestones that a rank reports to its supervisor, the process that `roundel run` puts above
// it, and the socket that carries them.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "common/environment.hpp"

namespace roundel {

/// A point in a rank's life. It travels as one byte, which some milestones follow with text.
enum class Milestone : char {
  kInInit = 'i',
  kInitialized = 'j',
  kPeerFailed = 'd',  // another rank has gone, and this one's operations are about to fail
  kPeerFailedMidOperation = 'c',  // the same, and some operations are pending
  kLeaving = 'l',
  kFailing = 'f',      // the text is the error that is ending the rank
  kFoundSilent = 's',  // the text lists the ranks that are not responding, as ranges
  kFoundLate = 't',    // the text lists the ranks that are past the stall limit
  kPreempted = 'p',    // the ranks have agreed that a scheduler has signalled pre-emption
  kRestarting = 'r',   // the rank has saved its state, and exits to restart on the new hosts
  kListening = 'q',    // the supervisor may ask the sending socket what the rank is busy with
  kWork = 'w',         // the answer: the text names the work, such as a save, or is empty
  kExiting = 'x',      // the program's threads and exit handlers have all ended
};

/// The most bytes in a milestone's message. Longer text is cut short.
inline constexpr std::size_t kLongestMilestone = 4096;

/// The variable that holds NAME/SECRET for the supervisor's abstract datagram socket. An inherited
/// descriptor would not survive wrapper scripts. Every user of the host can find the name and send
/// to it, so each message begins with the secret.
inline constexpr const char* kSupervisorVariable = "_ROUNDEL_SUPERVISOR";

/// What a supervisor can tell its rank.
enum class Flag : std::uint8_t { kNewHosts, kRankTaken };

/// The name of the socket that stands for a flag. A supervisor raises the flag by binding it, and a
/// rank tests it by connecting. The name is part of the secret, so no other user can bind it first.
inline std::string_view name_of(Flag flag, std::string_view secret) {
  const std::size_t third = secret.size() / 3;
  return secret.substr(static_cast<std::size_t>(flag) * third, third);
}

/// The message for `work` that has outlasted the grace period.
std::string describe_cut(std::string_view work, std::size_t grace_seconds);

/// The address of an abstract Unix socket with a given name. A plain value.
struct SupervisorAddress {
  explicit SupervisorAddress(std::string_view name);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{};
  socklen_t size = 0;
};

/// A rank's client for its supervisor. Its methods never block or fail, and do nothing under other
/// launchers than `roundel run`. Any thread may call them.
class SupervisorClient {
 public:
  explicit SupervisorClient(const Environment& environment);

  /// Reports a milestone.
  void report(Milestone milestone, std::string_view text = {}) const;
  /// Opens a socket on which a byte arrives whenever the supervisor wants a kWork. The caller owns
  /// it. Returns -1 if there is no supervisor.
  [[nodiscard]] int listen_for_questions() const;
  /// Whether the launcher has found that an elastic job's hosts have changed.
  [[nodiscard]] bool have_hosts_changed() const { return is_raised(Flag::kNewHosts); }
  /// Whether some process of this rank has called init(). MPI lets only one do so.
  [[nodiscard]] bool is_rank_taken() const { return is_raised(Flag::kRankTaken); }

 private:
  [[nodiscard]] bool is_raised(Flag flag) const;
  [[nodiscard]] int connect_to(std::string_view name) const;
  void send_on(int socket, Milestone milestone, std::string_view text) const;

  std::string name_;
  std::string secret_;
};

}  // namespace roundel
