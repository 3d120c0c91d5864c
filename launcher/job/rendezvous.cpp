#include "launcher/job/rendezvous.hpp"

#include <fmt/format.h>

namespace roundel::launcher {

std::string Rendezvous::admit(Connection connection, const Hello& hello) {
  if (hello.version != ROUNDEL_VERSION) {
    return fmt::format(
        "{} has Roundel {}, but this host has {}; install the same version on every host",
        hello.host, hello.version, ROUNDEL_VERSION);
  }
  if (hello.lacks_shared_folder) {
    return fmt::format(
        "{} cannot see or write the state folder. An elastic job may lose any host, so --state-dir "
        "must name a folder that all hosts share",
        hello.host);
  }
  const auto size = std::ssize(seats_);
  if (hello.size != size || hello.rank < 0 || hello.rank >= size || seats_[hello.rank].is_taken) {
    return fmt::format(
        "a rank {} of {} has started, but Roundel asked for ranks 0 to {}, once each. Check that "
        "--mpi-args and --binding-args do not change the number of ranks",
        hello.rank, hello.size, size - 1);
  }
  note_addresses(hello.rank, connection.socket());
  own_.add(hello.rank, std::move(connection));
  seats_[hello.rank].is_taken = true;
  hellos[hello.rank] = hello;
  ++connected_;
  // In a job with relays, the last, partial batch gets one too. Sockets are read in turn, so a
  // directly connected rank would get as much of our attention as a whole relay.
  const bool is_batch_whole = own_.by_rank().size() == most_connections_ || is_complete();
  if (is_batch_whole && seats_.size() > most_connections_) start_relay();
  return {};
}

// Chooses MASTER_ADDR, which must be an address of rank 0's host that other hosts can reach. It is
// taken from the lowest rank that connects from another host. If that is rank 0, it is the peer's
// address. Otherwise rank 0 is on this host, and it is our end's.
void Rendezvous::note_addresses(int rank, const Descriptor& socket) {
  if (master_address_from_ && *master_address_from_ < rank) return;
  const std::string local = local_address(socket);
  const std::string peer = peer_address(socket);
  if (local == peer) return;
  master_address_ = rank == 0 ? peer : local;
  master_address_from_ = rank;
}

void Rendezvous::start_relay() {
  std::vector<int> ranks;
  for (const auto& entry : own_.by_rank()) ranks.push_back(entry.first);
  const Relay& relay = relays_.emplace_back(std::exchange(own_, {}));
  for (const int rank : ranks) seats_[rank].relay = &relay;
}

void Rendezvous::start_ranks(Start start, const HostShares& shares) const {
  start.variables.try_emplace("MASTER_ADDR", master_address_);
  start.variables.try_emplace("MASTER_PORT", std::to_string(hellos[0].free_port));
  int rank = 0;
  for (const HostShare& share : shares) {
    start.allotted_cpus = share.allotted_cpus;
    start.variables["GROUP_RANK"] = std::to_string(&share - shares.data());  // as torchrun's
    const std::string body = start.encode();
    for (const int end = rank + share.ranks; rank < end; ++rank) {
      const Relay* relay = seats_[rank].relay;
      relay != nullptr ? relay->send(rank, MessageKind::kStart, body)
                       : own_.send(rank, MessageKind::kStart, body);
    }
  }
}

void Rendezvous::send_to_all(MessageKind kind, std::string_view body) const {
  own_.send_to_all(kind, body);
  for (const Relay& relay : relays_) relay.send_to_all(kind, body);
}

void Rendezvous::signal_ranks(int number) const {
  send_to_all(MessageKind::kSignal, std::string(1, static_cast<char>(number)));
}

void Rendezvous::watch(Poll& poll, const Receive& receive) {
  own_.watch(poll, receive);
  for (Relay& relay : relays_) relay.watch(poll, receive);
}

void Rendezvous::disconnect() {
  own_ = {};
  relays_.clear();
}

}  // namespace roundel::launcher
