// Starts MPI, and creates the Transport that runs over it.
#pragma once

#include <functional>
#include <string>

#include "ops/transport.hpp"

namespace roundel::mpi {

/// Which processes form the job: by default, all of MPI's world. A plain value.
struct Membership {
  std::vector<int> world_ranks;     // in the order of their new ranks
  std::optional<int> communicator;  // or a communicator of the program's, as a Fortran handle

  [[nodiscard]] bool is_default() const { return world_ranks.empty() && !communicator; }
};

/// Whether the program has started MPI by itself, or we have in an earlier call.
bool is_started();

/// Such as "Open MPI v4.1.4". It starts nothing.
std::string library_name();

/// Initialises MPI, unless that has been done. connect() does so too; this is for a caller that
/// wants to tell the two phases apart. Roundel makes one MPI call at a time, so it asks for
/// MPI_THREAD_MULTIPLE only to let the program call MPI too.
void start(bool wants_all_threads = true);

/// These three need MPI to be started.
int world_size();
bool allows_all_threads();
/// The layer that carries MPI's messages, such as "ucx" or "ch4:ofi", or empty if it is unknown.
std::string transport_name();

/// Creates a transport on a private communicator of the ranks in `membership`. It is collective
/// among them, and blocks. If this call initialises MPI, then MPI is finalised only at a successful
/// exit of the process, so connect() can be called again until then. While such a later call waits
/// for the other ranks it calls `check_interrupt`, which may throw. Throws UsageError for a
/// membership that is invalid, or leaves this process out.
std::unique_ptr<Transport> connect(const std::function<void()>& check_interrupt = {},
                                   const Membership& membership = {});

}  // namespace roundel::mpi
