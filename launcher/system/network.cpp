#include "launcher/system/network.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
/// The kernel lowers this to net.core.somaxconn, which a site may have raised above SOMAXCONN.
constexpr int kLongestBacklog = 65535;

sockaddr* generic(sockaddr_in& endpoint) { return reinterpret_cast<sockaddr*>(&endpoint); }

sockaddr_in endpoint_at(const char* address, int port) {
  sockaddr_in endpoint{};
  endpoint.sin_family = AF_INET;
  endpoint.sin_port = htons(static_cast<std::uint16_t>(port));
  inet_pton(AF_INET, address, &endpoint.sin_addr);
  return endpoint;
}

template <typename Query>
sockaddr_in endpoint_of(const Descriptor& socket, Query query) {
  sockaddr_in endpoint{};
  socklen_t size = sizeof endpoint;
  query(socket.get(), generic(endpoint), &size);
  return endpoint;
}

std::string address_text(const sockaddr_in& endpoint) {
  std::array<char, INET_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET, &endpoint.sin_addr, text.data(), text.size());
}

void set_option(const Descriptor& socket, int level, int option, int value = 1) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

/// Accepted sockets inherit the listener's options.
Descriptor open_socket() {
  Descriptor opened(checked(socket(AF_INET, SOCK_STREAM | kSocketFlags, 0), "socket"));
  set_option(opened, IPPROTO_TCP, TCP_NODELAY);
  // A host that has been silent for two minutes is lost.
  set_option(opened, SOL_SOCKET, SO_KEEPALIVE);
  set_option(opened, IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set_option(opened, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set_option(opened, IPPROTO_TCP, TCP_KEEPCNT, 6);
  return opened;
}

}  // namespace

Words own_addresses(const Words& interfaces) {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  Words addresses;
  Words names;
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || one->ifa_addr->sa_family != AF_INET ||
        (one->ifa_flags & IFF_UP) == 0) {
      continue;
    }
    names.emplace_back(one->ifa_name);
    if (interfaces.empty() || std::count(interfaces.begin(), interfaces.end(), names.back()) > 0) {
      addresses.push_back(address_text(*reinterpret_cast<const sockaddr_in*>(one->ifa_addr)));
    }
  }
  if (addresses.empty() && !interfaces.empty()) {
    throw BadInput(
        fmt::format("--network-interfaces names {}, but this host has {}; choose from those",
                    fmt::join(interfaces, ", "), fmt::join(names, ", ")));
  }
  std::stable_partition(addresses.begin(), addresses.end(),
                        [](const std::string& address) { return !address.starts_with("127."); });
  return addresses;
}

Descriptor listen_on(bool is_loopback_only, int port) {
  Descriptor listener = open_socket();
  if (port != 0) set_option(listener, SOL_SOCKET, SO_REUSEADDR);
  sockaddr_in endpoint = endpoint_at(is_loopback_only ? kLoopback : "0.0.0.0", port);
  if (bind(listener.get(), generic(endpoint), sizeof endpoint) != 0 ||
      listen(listener.get(), kLongestBacklog) != 0) {
    throw LaunchError(
        fmt::format("cannot listen on port {}: {}. Choose another with --control-port", port,
                    error_text(errno)));
  }
  return listener;
}

Descriptor accept_from(const Descriptor& listener) {
  return Descriptor(accept4(listener.get(), nullptr, nullptr, kSocketFlags));
}

Descriptor start_connecting(const std::string& address, int port) {
  Descriptor connection = open_socket();
  sockaddr_in endpoint = endpoint_at(address.c_str(), port);
  if (connect(connection.get(), generic(endpoint), sizeof endpoint) != 0 && errno != EINPROGRESS) {
    return {};
  }
  return connection;
}

int port_of(const Descriptor& socket) { return ntohs(endpoint_of(socket, getsockname).sin_port); }

std::string local_address(const Descriptor& socket) {
  return address_text(endpoint_of(socket, getsockname));
}

std::string peer_address(const Descriptor& socket) {
  return address_text(endpoint_of(socket, getpeername));
}

int free_port() {
  const Descriptor probe = open_socket();
  sockaddr_in endpoint = endpoint_at("0.0.0.0", 0);
  checked(bind(probe.get(), generic(endpoint), sizeof endpoint), "bind");
  return port_of(probe);
}

}  // namespace roundel::launcher
