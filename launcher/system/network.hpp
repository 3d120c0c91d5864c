// TCP over IPv4, with addresses as text. Every socket is non-blocking, and is closed on exec.
#pragma once

#include "launcher/input/words.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

inline constexpr const char* kLoopback = "127.0.0.1";

/// The addresses of the interfaces that are up, loopback last. If `interfaces` names some, only
/// those count, and it throws BadInput if none of them has an address.
Words own_addresses(const Words& interfaces);

/// Opens a listening socket. Port 0 means any free port. Throws LaunchError.
Descriptor listen_on(bool is_loopback_only, int port);
/// Accepts a connection. The descriptor is closed if none is waiting.
Descriptor accept_from(const Descriptor& listener);
/// Starts to connect; a failure shows when the socket is read. If it fails at once, the descriptor
/// is closed and errno is set.
Descriptor start_connecting(const std::string& address, int port);

int port_of(const Descriptor& socket);
std::string local_address(const Descriptor& socket);
std::string peer_address(const Descriptor& socket);

/// A port that nothing on this host is using.
int free_port();

}  // namespace roundel::launcher
