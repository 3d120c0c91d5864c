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
  kPreempted = 'p',    // the ranks have agreed that a scheduler has warned them
  kRestarting = 'r',   // the rank has saved its state, and exits to restart on the new hosts
};

/// The most bytes in a milestone's message. Longer text is cut short.
inline constexpr std::size_t kLongestMilestone = 4096;

/// The variable that names the supervisor's abstract datagram socket. An inherited descriptor would
/// not survive wrapper scripts.
inline constexpr const char* kSupervisorVariable = "_ROUNDEL_SUPERVISOR";

/// To tell the rank that the hosts have changed, the supervisor binds a second socket, whose name
/// is the first one's with this suffix.
inline constexpr std::string_view kNewHostsSuffix = "-hosts";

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
  explicit SupervisorClient(const Environment& environment)
      : name_(value_of(environment, kSupervisorVariable)) {}

  /// Reports a milestone.
  void report(Milestone milestone, std::string_view text = {}) const;
  /// Whether the launcher has found that an elastic job's hosts have changed.
  [[nodiscard]] bool have_hosts_changed() const;

 private:
  std::string name_;
};

}  // namespace roundel
