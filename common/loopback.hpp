// The variables that keep the libraries in a rank off the network, when its job has one host.
#pragma once

#include "common/launch_info.hpp"

namespace roundel {

/// The variables to set in a rank of `launch`. There are none if the job may have other hosts. A
/// user's own value stays, but a list of transports to leave out gets longer.
inline Environment loopback_variables(const LaunchInfo& launch, const Environment& environment) {
  if (!launch.is_on_one_host()) return {};
  const Environment wanted{
      // Open MPI's TCP transport listens on every interface, whichever it is told to use, so it is
      // left out with the others that cross a network. Shared memory carries the messages.
      {"OMPI_MCA_btl", "^tcp,ofi,uct,openib,usnic"},
      // UCX or libfabric lies under MPICH and Intel MPI, and under Open MPI on most clusters.
      {"UCX_TLS", "^tcp"},
      {"FI_TCP_IFACE", "lo"},
      {"FI_SOCKETS_IFACE", "lo"},
      // These two otherwise bind their sockets to an address that other hosts can reach.
      {"NCCL_SOCKET_IFNAME", "lo"},
      {"GLOO_SOCKET_IFNAME", "lo"},
  };
  Environment changes;
  for (const auto& [name, value] : wanted) {
    const std::string theirs(value_of(environment, name));
    if (!environment.contains(name)) {
      changes[name] = value;
    } else if (theirs.starts_with('^') && value.starts_with('^') &&
               !theirs.ends_with(value.substr(1))) {
      changes[name] = theirs + ',' + value.substr(1);
    }
  }
  return changes;
}

}  // namespace roundel
