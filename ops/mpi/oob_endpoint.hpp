// Out-of-band messages over MPI.
#pragma once

#include <list>

#include "ops/mpi/api.hpp"
#include "ops/transport.hpp"

namespace roundel::mpi {

/// Sends and receives the messages of one OobQueue, under a tag that is reserved for it.
/// Transport's threading rule applies.
class OobEndpoint {
 public:
  OobEndpoint(const Api& api, Comm world, OobQueue queue);
  OobEndpoint(const OobEndpoint&) = delete;
  OobEndpoint& operator=(const OobEndpoint&) = delete;
  ~OobEndpoint();

  void send_oob(int to, std::string text);
  /// Returns the next message. Call it until it returns nothing: only that last call tests the
  /// pending sends and frees the finished ones, which keeps reading N messages from costing N^2
  /// tests.
  std::optional<OobMessage> receive_oob();
  /// Whether anything has been sent. If so, it may still be in flight to a rank that no longer
  /// polls.
  [[nodiscard]] bool has_sent() const { return has_sent_; }

 private:
  /// A message, and the request that is sending or receiving it.
  struct InFlight {
    OobMessage message;
    std::optional<Request> request{};
  };

  /// The messages that destroyed endpoints left in flight. MPI may still access their text, so they
  /// are never freed.
  static std::list<InFlight>& unfinished();

  /// A request that fails counts as ended. Its message is lost, and the peer appears to be silent.
  bool has_ended(InFlight& entry) const;
  void post_receives();
  /// Moves all the messages that can be read from `incoming_` to `arrived_`.
  void collect_arrivals();

  const Api* api_;
  Comm world_;
  int tag_;
  std::list<InFlight> outgoing_;
  std::list<InFlight> incoming_;
  std::list<InFlight> arrived_;
  bool has_sent_ = false;
};

}  // namespace roundel::mpi
