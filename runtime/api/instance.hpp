// The process's one Runtime. Any thread may call anything.
#pragma once

#include "ops/mpi/mpi_transport.hpp"
#include "runtime/api/runtime.hpp"

namespace roundel::instance {

/// Collective and blocking. Does nothing if the runtime is up. `threads` is how many the framework
/// computes with, if it can tell.
void start(const WaitOptions& options = {}, int threads = 0,
           const mpi::Membership& membership = {});
/// Does nothing if it is not.
void stop(const WaitOptions& options = {});

/// For a program that `error` is ending. It tells the launcher and the other ranks, and exits
/// with `status` unless the process ends within two seconds. It does nothing in a job of one rank.
void report_fatal_error(const std::string& error, int status);

[[nodiscard]] bool is_running();
/// Throws NotInitializedError if it is not running.
std::shared_ptr<Runtime> get();

/// A forked child has the runtime's memory but none of its threads.
[[nodiscard]] bool is_forked_child();
/// Throws CollectiveError in one.
void refuse_forked_child();
/// get(), for a caller that is going to communicate.
inline std::shared_ptr<Runtime> usable() {
  refuse_forked_child();
  return get();
}

}  // namespace roundel::instance
