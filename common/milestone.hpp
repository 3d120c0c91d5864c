// How far a rank has got, as it tells the supervisor that `roundel run` puts above it.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "common/environment.hpp"

namespace roundel {

enum class Milestone : char {
  kInInit = 'i',
  kInitialized = 'j',
  kPeerFailed = 'd',  // another rank has gone, and this one's operations are about to fail
  kPeerFailedMidOperation = 'c',  // the same, and some are pending
  kLeaving = 'l',
  kFailing = 'f',      // with the error that is ending it
  kFoundSilent = 's',  // with the ranks that are not responding, as ranges
  kFoundLate = 't',    // with the ranks that are past the stall limit
  kPreempted = 'p',    // the ranks have agreed that a scheduler has warned them
  kRestarting = 'r',   // its state is saved, and it leaves for a job on the new hosts
};

/// Longer text is cut short.
inline constexpr std::size_t kLongestMilestone = 4096;

/// Holds the name of an abstract datagram socket. A descriptor would not survive wrapper scripts.
inline constexpr const char* kSupervisorVariable = "_ROUNDEL_SUPERVISOR";

/// Once the hosts have changed, the supervisor binds its name with this after it.
inline constexpr std::string_view kNewHostsSuffix = "-hosts";

/// A plain value.
struct SupervisorAddress {
  explicit SupervisorAddress(std::string_view name);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{};
  socklen_t size = 0;
};

/// Any thread may call anything.
class SupervisorLine {
 public:
  explicit SupervisorLine(const Environment& environment)
      : name_(value_of(environment, kSupervisorVariable)) {}

  /// These never block or fail, and do nothing under other launchers.
  void tell(Milestone milestone, std::string_view text = {}) const;
  [[nodiscard]] bool have_hosts_changed() const;

 private:
  std::string name_;
};

}  // namespace roundel
