// Starts MPI, and creates the Transport that runs over it.
#pragma once

#include <functional>
#include <string>

#include "ops/membership.hpp"
#include "ops/mpi/api.hpp"
#include "ops/transport.hpp"

namespace roundel::mpi {

/// The library's name and version, such as "Open MPI v4.1.4". It does not initialise MPI.
std::string library_name(const Api& api);

/// Initialises MPI, unless that has been done. It is then finalised only at a successful exit of
/// the process, so connect() can be called again until then. Roundel makes one MPI call at a time,
/// so it asks for MPI_THREAD_MULTIPLE only to let the program call MPI too.
void start(const Api& api, bool wants_all_threads = true);
/// Does now what a successful exit would do, for a process that is about to skip its exit handlers.
void finish(const Api& api);

/// Whether MPI provides MPI_THREAD_MULTIPLE. This and the functions below need start() first.
bool allows_all_threads(const Api& api);
/// The layer that carries MPI's messages, such as "ucx" or "ch4:ofi", or empty if it is unknown.
std::string transport_name(const Api& api);

/// Creates a transport on a private communicator of the ranks in `membership`. It is collective
/// among them, and blocks. While a later call waits for the other ranks it calls `check_interrupt`,
/// which may throw. Throws UsageError for a membership that is invalid, or leaves this process out.
std::unique_ptr<Transport> connect(const Api& api, const Membership& membership,
                                   const std::function<void()>& check_interrupt);

}  // namespace roundel::mpi
