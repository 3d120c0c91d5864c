#include "launcher/job/rendezvous.hpp"

#include <fmt/format.h>

#include "launcher/system/network.hpp"

namespace roundel::launcher {

std::string Rendezvous::admit(Connection connection, const Hello& hello) {
  if (hello.version != ROUNDEL_VERSION) {
    return fmt::format("{} has Roundel {}, but this host has " ROUNDEL_VERSION, hello.host,
                       hello.version);
  }
  if (hello.lacks_shared_folder) {
    return fmt::format(
        "{} cannot see or write the state folder. Any host may be lost, so --state-dir must name "
        "a folder that they all share",
        hello.host);
  }
  const auto size = std::ssize(connections);
  if (hello.size != size || hello.rank < 0 || hello.rank >= size ||
      connections[hello.rank].is_open()) {
    return fmt::format(
        "a rank {} of {} has started, but the plan has ranks 0 to {}, once each; see --mpi-args "
        "and --binding-args",
        hello.rank, hello.size, size - 1);
  }
  connections[hello.rank] = std::move(connection);
  hellos[hello.rank] = hello;
  ++connected_;
  return {};
}

// An address of rank 0's host that a connection between hosts has just been seen to use.
std::string Rendezvous::master_address() const {
  for (const Connection& connection : connections) {
    const std::string local = local_address(connection.socket());
    const std::string peer = peer_address(connection.socket());
    if (local != peer) return &connection == connections.data() ? peer : local;
  }
  return kLoopback;
}

void Rendezvous::start_ranks(Start start, const HostShares& shares) const {
  start.variables.try_emplace("MASTER_ADDR", master_address());
  start.variables.try_emplace("MASTER_PORT", std::to_string(hellos[0].free_port));
  auto connection = connections.begin();
  for (const HostShare& share : shares) {
    start.allotted_cpus = share.allotted_cpus;
    start.variables["GROUP_RANK"] = std::to_string(&share - shares.data());  // as torchrun's
    const std::string body = start.encode();
    for (const auto end = connection + share.ranks; connection != end; ++connection) {
      connection->send(MessageKind::kStart, body);
    }
  }
}

void Rendezvous::send_to_all(MessageKind kind, std::string_view body) const {
  for (const Connection& connection : connections) {
    if (!connection.has_ended()) connection.send(kind, body);
  }
}

void Rendezvous::signal_ranks(int number) const {
  send_to_all(MessageKind::kSignal, std::string(1, static_cast<char>(number)));
}

}  // namespace roundel::launcher
