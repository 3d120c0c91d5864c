// Transport's letters over MPI.
#pragma once

#include <mpi.h>

#include <list>

#include "ops/transport.hpp"

namespace roundel::mpi {

/// Transport's threading rule applies.
class OobEndpoint {
 public:
  OobEndpoint(MPI_Comm world, OobQueue box);
  OobEndpoint(const OobEndpoint&) = delete;
  OobEndpoint& operator=(const OobEndpoint&) = delete;
  ~OobEndpoint();

  void send_oob(int to, std::string text);
  std::optional<OobMessage> receive_oob();
  /// If so, a letter may still be on its way to a rank that no longer looks.
  [[nodiscard]] bool has_posted() const { return has_posted_; }

 private:
  struct Envelope {
    OobMessage message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  /// Of mailboxes that have gone. MPI may yet touch their text, so it is never freed.
  static std::list<Envelope>& unfinished();

  MPI_Comm world_;
  int tag_;
  std::list<Envelope> outgoing_;
  std::list<Envelope> incoming_;
  bool has_posted_ = false;
};

}  // namespace roundel::mpi
