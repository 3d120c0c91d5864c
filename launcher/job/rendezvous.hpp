// The rendezvous of a job's supervisors with the launcher, before any rank starts.
#pragma once

#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// Collects a connection from the supervisor of each rank, checks them against the plan, and then
/// sends to them all.
class Rendezvous {
 public:
  explicit Rendezvous(int size) : connections(size), hellos(size) {}

  /// Adds a supervisor and returns empty text, or returns why it does not belong to the job.
  std::string admit(Connection connection, const Hello& hello);
  [[nodiscard]] bool is_complete() const { return connected_ == connections.size(); }

  /// Sends kStart to every supervisor, once is_complete(). It adds MASTER_ADDR and MASTER_PORT if
  /// `start` lacks them.
  void start_ranks(Start start, const HostShares& shares) const;
  /// These skip the connections that have ended.
  void send_to_all(MessageKind kind, std::string_view body = {}) const;
  void signal_ranks(int number) const;

  std::vector<Connection> connections;  // by rank
  std::vector<Hello> hellos;

 private:
  [[nodiscard]] std::string master_address() const;

  std::size_t connected_ = 0;
};

}  // namespace roundel::launcher
