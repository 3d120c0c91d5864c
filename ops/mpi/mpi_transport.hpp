#pragma once

#include <functional>
#include <string>

#include "ops/transport.hpp"

namespace roundel::mpi {

/// Whether the program has started MPI by itself, or we have in an earlier call.
bool is_started();

/// Such as "Open MPI v4.1.4". It starts nothing.
std::string library_name();

/// The first part of connect(), for a caller that wants to tell the two apart.
void start();

/// Joins MPI's world on a private communicator. Collective and blocking. If this starts MPI, it
/// also finalises MPI at a successful exit, so that it can be called again in between.
/// While a later call waits for the other ranks it calls `check_interrupt`, which may throw.
std::unique_ptr<Transport> connect(const std::function<void()>& check_interrupt = {});

}  // namespace roundel::mpi
