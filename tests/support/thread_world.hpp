// Ranks as threads, so that tests need no MPI and ThreadSanitizer sees every rank.
#pragma once

#include <functional>

#include "runtime/api/runtime.hpp"

namespace roundel::test {

/// Returns one transport for each entry of `hosts`, which names that rank's host. They promise no
/// more than MPI does: a send ends only once it has been received, and any call may randomly make
/// no progress.
std::vector<std::unique_ptr<Transport>> thread_transports(const std::vector<int>& hosts);

/// How many messages one of those transports has sent, not counting those out of band.
std::size_t messages_sent_by(const Transport& transport);
std::size_t bytes_sent_by(const Transport& transport);

/// Runs `body(index)` on `count` threads. An exception fails the test.
void run_threads(std::size_t count, const std::function<void(std::size_t)>& body);

/// Starts a runtime for each entry of `hosts`, runs `body` on each, and shuts them down.
void run_ranks(const std::vector<int>& hosts, const Environment& environment,
               const std::function<void(Runtime&)>& body);

/// A one-dimensional float32 allreduce in place.
Request sum_of(std::vector<float>& values, std::string name = {}, int process_set = 0);

/// The message of the `Error` that `action` throws.
template <typename Error>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace roundel::test
