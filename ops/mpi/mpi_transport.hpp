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

/// The first part of connect(), for a caller that wants to tell the two apart. Roundel makes one
/// call at a time, so MPI_THREAD_MULTIPLE is asked for only to let the program call MPI too.
void start(bool wants_all_threads = true);

/// These three need MPI to be started.
int world_size();
bool allows_all_threads();
/// What carries MPI's messages, such as "ucx" or "ch4:ofi". It is empty if the library does not
/// say.
std::string transport_name();

/// Joins the members on a private communicator. Collective among them, and blocking. If this starts
/// MPI, it also finalises MPI at a successful exit, so that it can be called again in between.
/// While a later call waits for the other ranks it calls `check_interrupt`, which may throw.
/// Throws UsageError for a membership that is wrong, or leaves this process out.
std::unique_ptr<Transport> connect(const std::function<void()>& check_interrupt = {},
                                   const Membership& membership = {});

}  // namespace roundel::mpi
