#include "runtime/instance.hpp"

#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "ops/mpi/mpi_transport.hpp"
#include "ops/net/lone_transport.hpp"

namespace roundel::instance {
namespace {

struct State {
  std::mutex lifecycle;  // held through a whole start or stop
  std::mutex access;
  std::shared_ptr<Runtime> runtime;
  bool has_run = false;
  std::atomic<bool> forked{false};
};

// Never destroyed: a forked child must not try to join the parent's coordinator.
State& state() {
  static auto* const state = new State;
  return *state;
}

// MPI_Init takes a good part of a second and may fork a daemon, so a lone process is spared it.
bool was_launched(const Environment& environment) {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_ID",
                               "JSM_NAMESPACE_RANK", "PALS_RANKID", "FLUX_TASK_RANK"}) {
    if (environment.contains(variable)) return true;
  }
  const auto tasks = environment.find("SLURM_STEP_NUM_TASKS");
  return tasks != environment.end() && tasks->second != "1";
}

std::unique_ptr<Transport> join_world(const Environment& environment, const WaitOptions& options) {
  if (!mpi::is_started() && !was_launched(environment)) {
    return std::make_unique<net::LoneTransport>();
  }
  // A child inherits the launcher's variables, and MPI would abort the job over the second claim.
  constexpr const char* kOwner = "_ROUNDEL_RANK_PROCESS";
  const std::string self = std::to_string(getpid());
  if (const auto owner = environment.find(kOwner); owner == environment.end()) {
    setenv(kOwner, self.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): as MPI_Init does
  } else if (owner->second != self) {
    throw CollectiveError(
        "this process was started by a rank, as a DataLoader worker is, and cannot join the job; "
        "move init() under `if __name__ == '__main__':`");
  }
  return mpi::connect(options.check_interrupt);
}

void stop_at_exit(int status, void* /*unused*/) {
  if (state().forked) return;
  if (status == 0) return stop();
  // A failing rank does not wait to be answered.
  const std::lock_guard lock(state().access);
  state().runtime.reset();
}

}  // namespace

void start(const WaitOptions& options) {
  refuse_forked_child();
  const std::lock_guard starting(state().lifecycle);
  if (is_running()) return;
  const Environment environment = current_environment();
  auto runtime = std::make_shared<Runtime>(join_world(environment, options), environment);
  // NCCL has no other way to be told, and reads this when a communicator is made.
  if (runtime->settings().nccl_ring != 0) {
    setenv("NCCL_ALGO", "Ring", 1);  // NOLINT(concurrency-mt-unsafe): as MPI_Init does
  }
  const std::lock_guard lock(state().access);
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
  if (runtime) runtime->shutdown(options);
}

bool is_running() {
  if (state().forked) return state().runtime != nullptr;
  const std::lock_guard lock(state().access);
  return state().runtime != nullptr;
}

std::shared_ptr<Runtime> get() {
  // A child may still ask for its rank, but the lock may have been held when it was forked.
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
