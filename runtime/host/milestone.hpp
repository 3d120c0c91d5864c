// How far a rank has got, as it tells the supervisor that `roundel run` puts above it.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "runtime/host/environment.hpp"

namespace roundel {

enum class Milestone : char {
  kInInit = 'i',
  kJoined = 'j',
  kLetDown = 'd',  // another rank has gone, and this one's operations are about to fail
  kLeaving = 'l',
};

/// Holds the name of an abstract datagram socket. A descriptor would not survive wrapper scripts.
inline constexpr const char* kSupervisorVariable = "_ROUNDEL_SUPERVISOR";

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

  /// Never blocks or fails, and does nothing under other launchers.
  void tell(Milestone milestone) const;

 private:
  std::string name_;
};

}  // namespace roundel
