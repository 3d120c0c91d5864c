// The Transport of a job on one host that has no MPI.
#pragma once

#include "ops/net/socket_rendezvous.hpp"
#include "ops/transport.hpp"

namespace roundel::net {

/// Creates a transport over Unix sockets. By default it is that of a process that is alone.
/// Tensors go through shared memory where they can, so this is simple rather than fast: it copies
/// each message on both sides.
std::unique_ptr<Transport> make_socket_transport(const Connections& connections = {nullptr});

}  // namespace roundel::net
