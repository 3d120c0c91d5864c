// The supervisors of a job as they call in, checked against the plan.
#pragma once

#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

class Muster {
 public:
  explicit Muster(int size) : connections(size), hellos(size) {}

  /// Returns why this supervisor does not belong to the job, or nothing.
  std::string admit(Connection connection, const Hello& hello);
  [[nodiscard]] bool is_complete() const { return arrived_ == connections.size(); }

  /// Needs all of them. It adds what `start` lacks of MASTER_ADDR and MASTER_PORT.
  void start_ranks(Start start, const Shares& shares) const;
  /// These do nothing for those that have ended.
  void tell_all(MessageKind kind, std::string_view body = {}) const;
  void signal_ranks(int number) const;

  std::vector<Connection> connections;  // by rank
  std::vector<Hello> hellos;

 private:
  [[nodiscard]] std::string master_address() const;

  std::size_t arrived_ = 0;
};

}  // namespace roundel::launcher
