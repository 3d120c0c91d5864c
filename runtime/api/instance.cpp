#include "runtime/api/instance.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <cstdlib>
#include <utility>

#include "common/milestone.hpp"
#include "common/origin.hpp"
#include "runtime/api/init.hpp"
#include "runtime/base/threads.hpp"

namespace roundel::instance {
namespace {

/// The time that a failing rank gets for its exit handlers, and for threads that are still running.
constexpr std::chrono::seconds kTimeToExit{2};

/// The runtime's only global state.
struct State {
  std::mutex lifecycle;  // held through a whole start or stop
  std::mutex access;
  std::shared_ptr<Runtime> runtime;
  bool has_run = false;
  bool has_had_peers = false;
  std::atomic<bool> forked{false};
};

// The state is never destroyed, so that a forked child does not wait for its parent's threads.
State& state() {
  static auto* const state = new State;
  return *state;
}

// Tells the supervisor that this rank is leaving. The other ranks' operations are about to fail,
// and `roundel run` must not blame them.
void announce_departure() { SupervisorLine(current_environment()).tell(Milestone::kLeaving); }

void stop_at_exit(int status, void* /*unused*/) {
  if (state().forked) return;
  if (status == 0) return stop();
  // A failing rank drops the runtime without waiting for the other ranks to answer.
  const std::lock_guard lock(state().access);
  if (state().runtime) announce_departure();
  state().runtime.reset();
}

}  // namespace

void start(const WaitOptions& options, int threads, const mpi::Membership& membership) {
  refuse_forked_child();
  const std::lock_guard starting(state().lifecycle);
  if (is_running()) return;
  auto runtime =
      init_runtime(current_environment(), options, threads, membership, !state().has_run);
  const std::lock_guard lock(state().access);
  state().has_had_peers = state().has_had_peers || runtime->placement().size > 1;
  state().runtime = std::move(runtime);
  if (!std::exchange(state().has_run, true)) {
    // Registered after MPI's own handler, so that it runs before it.
    on_exit(stop_at_exit, nullptr);
    pthread_atfork(nullptr, nullptr, [] { state().forked = true; });
  }
}

void stop(const WaitOptions& options) {
  if (state().forked) return;
  const std::lock_guard stopping(state().lifecycle);
  std::shared_ptr<Runtime> runtime;
  {
    const std::lock_guard lock(state().access);
    runtime.swap(state().runtime);
  }
  if (!runtime) return;
  announce_departure();
  runtime->shutdown(options);
}

void report_fatal_error(const std::string& error, int status) {
  if (state().forked) return;
  const std::lock_guard lock(state().access);
  if (!state().has_had_peers) return;
  const Environment environment = current_environment();
  SupervisorLine(environment).tell(Milestone::kFailing, error);
  start_thread("roundel exit", [status] {
    std::this_thread::sleep_for(kTimeToExit);
    std::_Exit(status);
  }).detach();
  if (!state().runtime) return;
  Runtime& runtime = *state().runtime;
  const std::string reason = fmt::format("rank {} has failed with {}", runtime.placement().rank,
                                         error.substr(0, error.find('\n')));
  // `roundel run` prints the error itself, whereas other launchers report only the exit status.
  if (!Origin::of(environment).is_roundel_run) runtime.log().write(Log::Level::kError, reason);
  runtime.fail_everywhere(reason);
}

bool is_running() {
  if (state().forked) return state().runtime != nullptr;
  const std::lock_guard lock(state().access);
  return state().runtime != nullptr;
}

std::shared_ptr<Runtime> get() {
  // A forked child may still ask for its rank, but the lock may have been held at the fork.
  std::unique_lock lock(state().access, std::defer_lock);
  if (!state().forked) lock.lock();
  if (state().runtime) return state().runtime;
  throw NotInitializedError(state().has_run
                                ? "Roundel has been shut down; call init() again before using it"
                                : "Roundel has not been initialised; call init() first");
}

bool is_forked_child() { return state().forked; }

void refuse_forked_child() {
  if (!state().forked) return;
  throw CollectiveError(
      "this process is a fork of a rank, such as a DataLoader worker, and cannot take part in "
      "collectives; make the call in the rank itself");
}

}  // namespace roundel::instance
