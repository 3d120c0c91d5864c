// How far a rank has got, as it tells the supervisor that `roundel run` puts above it.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "runtime/host/environment.hpp"

namespace roundel {

enum class Milestone : char { kInInit = 'i', kJoined = 'j', kLeaving = 'l' };

/// Holds the name of an abstract datagram socket. A descriptor would not survive wrapper scripts.
inline constexpr const char* kSupervisorVariable = "_ROUNDEL_SUPERVISOR";

/// A plain value.
struct SupervisorAddress {
  explicit SupervisorAddress(std::string_view name);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{};
  socklen_t size = 0;
};

/// Never blocks or fails, and does nothing under other launchers.
void tell_supervisor(const Environment& environment, Milestone milestone);

}  // namespace roundel
