#include "runtime/api/instance.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "common/launch_info.hpp"
#include "common/milestone.hpp"
#include "ops/mpi/mpi_transport.hpp"
#include "runtime/base/threads.hpp"
#include "runtime/startup/world.hpp"

namespace roundel::instance {
namespace {

using Stage = StartupWatch::Stage;

constexpr StartupWatch::Seconds kFirstWarning{30};

// Refuses init() in a child of a rank. A child inherits the launcher's variables, and the job
// would fail if a second process claimed the same rank.
void claim_rank(const Environment& environment) {
  constexpr const char* kOwner = "_ROUNDEL_RANK_PROCESS";
  const std::string self = std::to_string(getpid());
  if (const auto owner = environment.find(kOwner); owner == environment.end()) {
    setenv(kOwner, self.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): as MPI_Init does
  } else if (owner->second != self) {
    throw CollectiveError(
        "this process was started by a rank (it may be a DataLoader worker), and cannot take part "
        "in the job; move init() under `if __name__ == '__main__':`");
  }
}

StartupWatch::Reporter report_slow_start(Settings settings, int rank) {
  settings.log_level = static_cast<std::size_t>(Log::Level::kWarning);  // a hang is never silent
  return [log = Log(settings, rank)](const std::string& message, bool is_past_limit) {
    if (!is_past_limit) return log.write(Log::Level::kWarning, message);
    log.write(Log::Level::kFatal, message + ". That is the limit set by ROUNDEL_START_TIMEOUT");
    std::_Exit(1);
  };
}

/// Connects to the other ranks, and builds the Runtime. It is collective and blocking.
/// `threads` is as for RankResources::of_this_process(). The use of the hardware is examined only
/// if `is_first`. After ROUNDEL_START_TIMEOUT it ends the process, since MPI_Init cannot be
/// cancelled.
std::shared_ptr<Runtime> init_runtime(const Environment& environment, const WaitOptions& options,
                                      int threads, const Membership& membership, bool is_first) {
  const LaunchInfo launch = LaunchInfo::of(environment);
  const SupervisorClient supervisor(environment);
  std::optional<StartupWatch> watch;
  if (launch.offers_mpi() || !launch.rendezvous.empty()) {
    claim_rank(environment);
    supervisor.report(Milestone::kInInit);
    const Settings settings = Settings::read(environment);
    watch.emplace(kFirstWarning, StartupWatch::Seconds(settings.start_timeout),
                  report_slow_start(settings, launch.rank));
  }
  const auto enter = [&watch](Stage stage) { watch ? watch->enter(stage) : void(); };
  std::unique_ptr<Transport> transport;
  try {
    transport = World::get().connect(membership, options.check_interrupt, enter);
  } catch (const CannotStartAgain&) {
    supervisor.report(Milestone::kPeerFailed);  // so that a rank which has crashed gets the blame
    throw;
  }
  enter(Stage::kSetUp);
  const Placement placement = Placement::of(transport->rank(), transport->hosts());
  // A job on a subset of the world is not examined: it cannot tell what else is on its hosts.
  const Findings findings =
      is_first && placement.size == World::get().size()
          ? examine(RankResources::of_this_process(environment, placement.local_size, threads))
          : Findings();
  auto runtime =
      std::make_shared<Runtime>(std::move(transport), environment, gpu::load_api, findings);
  supervisor.report(Milestone::kInitialized);
  return runtime;
}

/// The runtime's only global state.
struct State {
  std::mutex lifecycle;  // held through a whole start or stop
  std::mutex access;
  std::shared_ptr<Runtime> runtime;
  bool has_run = false;
  std::atomic<bool> is_stopping{false};
  std::atomic<bool> is_failing{false};
  std::mutex work_mutex;
  std::string work;  // what report_work() was last told, in words
  std::atomic<bool> has_work_besides_handlers{false};
  std::string untold_error;  // which the other ranks are yet to hear of; guarded by `access`
  std::atomic<bool> forked{false};
};

// The state is never destroyed, so that a forked child does not wait for its parent's threads.
State& state() {
  static auto* const state = new State;
  return *state;
}

// Tells the supervisor that this rank is leaving. The other ranks' operations are about to fail,
// and `roundel run` must not blame them.
void announce_departure() { SupervisorClient(current_environment()).report(Milestone::kLeaving); }

/// Fails the other ranks' operations with this rank's error, if they have not heard of it yet. The
/// caller holds `access`.
void tell_peers_of_error() {
  const std::string error = std::exchange(state().untold_error, "");
  if (error.empty() || !state().runtime || state().runtime->placement().size == 1) return;
  Runtime& runtime = *state().runtime;
  const std::string reason = fmt::format("rank {} has failed with {}", runtime.placement().rank,
                                         error.substr(0, error.find('\n')));
  // `roundel run` prints the error itself, whereas other launchers report only the exit status.
  if (!LaunchInfo::of(current_environment()).is_roundel_run)
    runtime.log().write(Log::Level::kError, reason);
  runtime.fail_everywhere(reason);
}

void stop_at_exit(int status, void* /*unused*/) {
  if (state().forked) return;
  SupervisorClient(current_environment()).report(Milestone::kExiting);
  if (status == 0) return stop();
  // A failing rank drops the runtime without waiting for the other ranks to answer.
  const std::lock_guard lock(state().access);
  tell_peers_of_error();
  if (state().runtime) announce_departure();
  state().runtime.reset();
}

/// Ends the process with `status` after the grace period, and says what that cuts short.
void exit_after_grace(const Environment& environment, int status) {
  const Settings settings = Settings::read(environment);
  const Log log(settings, LaunchInfo::of(environment).rank);
  start_thread("roundel exit", [log, status, grace = settings.grace_seconds] {
    std::this_thread::sleep_for(std::chrono::seconds(grace));
    const std::lock_guard lock(state().work_mutex);
    if (!state().work.empty()) log.write(Log::Level::kError, describe_cut(state().work, grace));
    if (const std::unique_lock access(state().access, std::try_to_lock); access.owns_lock()) {
      tell_peers_of_error();
    }
    std::_Exit(status);
  }).detach();
}

}  // namespace

void start(const WaitOptions& options, int threads, const Membership& membership) {
  refuse_forked_child();
  const std::lock_guard starting(state().lifecycle);
  if (is_running()) return;
  auto runtime =
      init_runtime(current_environment(), options, threads, membership, !state().has_run);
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
  if (!runtime) return;
  announce_departure();
  state().is_stopping = true;
  try {
    runtime->shutdown(options);
  } catch (...) {
    state().is_stopping = false;
    throw;
  }
  state().is_stopping = false;
}

void leave_job() {
  if (state().forked) return;
  stop_at_exit(0, nullptr);
  if (World::get().has_mpi()) mpi::finish(*World::get().mpi().api);
}

void report_fatal_error(const std::string& error, int status) {
  if (state().forked || state().is_failing.exchange(true)) return;
  const std::lock_guard lock(state().access);
  const Environment environment = current_environment();
  SupervisorClient(environment).report(Milestone::kFailing, error);
  exit_after_grace(environment, status);
  state().untold_error = error;
  // A peer that hears of the error exits, and any launcher but ours then kills this rank. So under
  // those launchers, a rank with unfinished work tells its peers only afterwards.
  const bool can_tell = environment.contains(kSupervisorVariable);
  if (can_tell || !state().has_work_besides_handlers) tell_peers_of_error();
}

void report_work(const std::string& threads, bool has_main_ended) {
  if (state().forked) return;
  const std::lock_guard lock(state().work_mutex);
  // Our own exit handler does not count, since it only waits for ranks that may be gone.
  const bool runs_handlers = has_main_ended && !state().is_stopping;
  state().has_work_besides_handlers = !threads.empty();
  state().work = threads.empty() && runs_handlers ? "an exit handler" : threads;
  SupervisorClient(current_environment()).report(Milestone::kWork, state().work);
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
