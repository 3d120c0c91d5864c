// The processes that were launched together, and the transport by which init() reaches them: Unix
// sockets if the launcher has named a rendezvous, and otherwise MPI.
#pragma once

#include <mutex>

#include "ops/membership.hpp"
#include "ops/net/socket_transport.hpp"
#include "runtime/startup/mpi_library.hpp"
#include "runtime/startup/watch.hpp"

namespace roundel {

/// What a process keeps of its launch from one init() to the next. One thread at a time may call
/// connect(), and any thread the rest.
class World {
 public:
  using Progress = std::function<void(StartupWatch::Stage)>;

  /// The process's own, which is never destroyed.
  static World& get();

  /// Connects to the other members. It is collective among them, and blocks. It tells `progress`
  /// what it is about to wait for. Throws UsageError or CollectiveError, as it does if the launched
  /// processes would each train alone.
  std::unique_ptr<Transport> connect(const Membership& membership = {},
                                     const std::function<void()>& check_interrupt = {},
                                     const Progress& progress = {});
  /// How many processes were launched. It is valid after connect().
  [[nodiscard]] int size() const { return size_; }

  /// The MPI library, which the first call loads. Throws CollectiveError.
  const MpiLibrary& mpi();
  /// Whether the program could use MPI among the launched processes.
  bool has_mpi();

 private:
  std::unique_ptr<Transport> connect_by_sockets(const LaunchInfo& launch,
                                                const Membership& membership,
                                                const std::function<void()>& check_interrupt);
  void start_mpi(const LaunchInfo& launch, const Environment& environment);

  std::mutex loading_;
  std::optional<MpiLibrary> mpi_;
  std::optional<net::SocketRendezvous> rendezvous_;
  int size_ = 1;
};

}  // namespace roundel
