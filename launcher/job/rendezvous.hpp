// The rendezvous of a job's supervisors with the launcher, before any rank starts.
#pragma once

#include <list>

#include "launcher/job/relay.hpp"
#include "launcher/system/network.hpp"

namespace roundel::launcher {

/// Collects a connection from the supervisor of each rank, checks them against the plan, and then
/// carries messages to and from them all.
class Rendezvous {
 public:
  /// If there are more than `most_connections` ranks, relays hold the connections, that many each.
  Rendezvous(int size, std::size_t most_connections)
      : hellos(size), seats_(size), most_connections_(most_connections) {}

  /// Adds a supervisor and returns empty text, or returns why it does not belong to the job.
  std::string admit(Connection connection, const Hello& hello);
  [[nodiscard]] bool is_complete() const { return connected_ == seats_.size(); }

  /// Sends kStart to every supervisor, once is_complete(). It adds MASTER_ADDR and MASTER_PORT if
  /// `start` lacks them.
  void start_ranks(Start start, const HostShares& shares) const;
  /// These skip the connections that have ended.
  void send_to_all(MessageKind kind, std::string_view body = {}) const;
  void signal_ranks(int number) const;
  /// Adds the sockets to `poll`. `receive` must outlive the call of poll.wait_until().
  void watch(Poll& poll, const Receive& receive);
  /// Closes every connection, which tells the supervisors that the job is over.
  void disconnect();

  std::vector<Hello> hellos;  // by rank

 private:
  /// Whether a rank has connected, and which relay holds its connection, if any does.
  struct Seat {
    bool is_taken = false;
    const Relay* relay = nullptr;
  };

  void note_addresses(int rank, const Descriptor& socket);
  void start_relay();

  std::vector<Seat> seats_;  // by rank
  std::size_t most_connections_;
  std::size_t connected_ = 0;
  ConnectionSet own_;
  std::list<Relay> relays_;
  std::string master_address_ = kLoopback;
  std::optional<int> master_address_from_;  // the rank whose connection gave it
};

}  // namespace roundel::launcher
