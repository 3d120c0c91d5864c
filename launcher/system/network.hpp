// TCP over IPv4, with addresses as text. No socket blocks, or survives exec.
#pragma once

#include "launcher/input/words.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

inline constexpr const char* kLoopback = "127.0.0.1";

/// Of the interfaces that are up, loopback last. If `interfaces` names some, only those count, and
/// it throws BadInput if none of them has one.
Words own_addresses(const Words& interfaces);

/// Port 0 is any. Throws LaunchError.
Descriptor listen_on(bool is_loopback_only, int port);
/// Closed if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);
/// The outcome shows when the socket is read. It is closed, with errno set, if that is known now.
Descriptor start_connecting(const std::string& address, int port);

int port_of(const Descriptor& socket);
std::string near_address(const Descriptor& socket);
std::string far_address(const Descriptor& socket);

/// One that nothing on this host is using.
int free_port();

}  // namespace roundel::launcher
