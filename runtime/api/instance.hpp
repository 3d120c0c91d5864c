// The process's one Runtime, with the init() and shutdown() that create and destroy it. Any thread
// may call anything.
#pragma once

#include "ops/membership.hpp"
#include "runtime/api/runtime.hpp"

namespace roundel::instance {

/// Starts the runtime, unless it is running. It is collective and blocking. `threads` is how many
/// threads the framework computes with, or 0 if that is not known.
void start(const WaitOptions& options = {}, int threads = 0, const Membership& membership = {});
/// Shuts the runtime down, if it is running.
void stop(const WaitOptions& options = {});
/// Does now what a successful exit would do: it shuts down, and finalises MPI.
void leave_job();

/// Tells the launcher and the other ranks that the program is ending because of `error`. Unless the
/// process ends within the grace period, it is made to exit with `status`. Only the first call
/// counts.
void report_fatal_error(const std::string& error, int status);
/// Tells the launcher what this rank is still doing, so that a failing job gives that work its
/// grace period. `threads` lists the program's busy threads, in words. The message at the end of
/// the grace period quotes it.
void report_work(const std::string& threads, bool has_main_ended);

[[nodiscard]] bool is_running();
/// Returns the runtime. Throws NotInitializedError if it is not running.
std::shared_ptr<Runtime> get();

/// Whether this process is a fork of a rank. It then has the runtime's memory but none of its
/// threads.
[[nodiscard]] bool is_forked_child();
/// Throws CollectiveError in a forked child.
void refuse_forked_child();
/// Like get(), but also refuses a forked child. It is for callers that are going to communicate.
inline std::shared_ptr<Runtime> usable() {
  refuse_forked_child();
  return get();
}

}  // namespace roundel::instance
