#include "runtime/api/init.hpp"

#include <unistd.h>

#include <cstdlib>

#include "common/milestone.hpp"
#include "ops/net/lone_transport.hpp"
#include "runtime/startup/watch.hpp"

namespace roundel {
namespace {

using Step = StartupWatch::Step;

constexpr StartupWatch::Seconds kPatience{30};

// Refuses init() in a child of a rank. A child inherits the launcher's variables, and MPI would
// abort the job if a second process claimed the same rank.
void claim_rank(const Environment& environment) {
  constexpr const char* kOwner = "_ROUNDEL_RANK_PROCESS";
  const std::string self = std::to_string(getpid());
  if (const auto owner = environment.find(kOwner); owner == environment.end()) {
    setenv(kOwner, self.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): as MPI_Init does
  } else if (owner->second != self) {
    throw CollectiveError(
        "this process was started by a rank, as a DataLoader worker is, and cannot join the job; "
        "move init() under `if __name__ == '__main__':`");
  }
}

// Open MPI 4 aborts in MPI_Init, with advice to rebuild it, unless it has Slurm's old libpmi.
void warn_of_missing_pmi(const Environment& environment, const Origin& origin, const Log& log) {
  if (origin.starter == Starter::kSrun && origin.local_rank == 0 &&
      !environment.contains("PMIX_RANK") && !environment.contains("PMI_RANK") &&
      mpi::library_name().starts_with("Open MPI v4")) {
    log.write(Log::Level::kWarning,
              "srun has given MPI no way to find the other tasks, and Open MPI may now abort. Use "
              "`srun --mpi=pmix`, or `roundel run`");
  }
}

StartupWatch::Report report_slow_start(Settings settings, int rank) {
  settings.log_level = static_cast<std::size_t>(Log::Level::kWarning);  // a hang is never silent
  return [log = Log(settings, rank)](const std::string& message, bool is_past_limit) {
    if (!is_past_limit) return log.write(Log::Level::kWarning, message);
    log.write(Log::Level::kFatal, message + ". That is the limit set by ROUNDEL_START_TIMEOUT");
    std::_Exit(1);
  };
}

}  // namespace

std::shared_ptr<Runtime> init_runtime(const Environment& environment, const WaitOptions& options,
                                      int threads, const mpi::Membership& membership,
                                      bool is_first) {
  const Origin origin = Origin::of(environment);
  const SupervisorLine supervisor(environment);
  const bool was_started = mpi::is_started();
  if (membership.communicator && !was_started) {
    throw UsageError("comm is a communicator of another MPI library than Roundel's, which is " +
                     mpi::library_name() +
                     "; build mpi4py for that one: pip install --no-binary mpi4py mpi4py");
  }
  const bool uses_mpi = was_started || origin.offers_mpi() || !membership.is_default();
  std::optional<StartupWatch> watch;
  std::unique_ptr<Transport> transport;
  if (uses_mpi) {
    claim_rank(environment);
    supervisor.tell(Milestone::kInInit);
    const Settings settings = Settings::read(environment);
    watch.emplace(kPatience, StartupWatch::Seconds(settings.start_timeout),
                  report_slow_start(settings, origin.rank));
    if (!was_started) warn_of_missing_pmi(environment, origin, Log(settings, origin.rank));
    mpi::start(settings.mpi_threads_disable == 0);
    watch->enter(was_started ? Step::kOtherRanks : Step::kFirstMessages);
    transport = mpi::connect(options.check_interrupt, membership);
    watch->enter(Step::kSetUp);
  } else {
    // MPI_Init takes a good part of a second and may fork a daemon.
    transport = std::make_unique<net::LoneTransport>();
  }
  const Placement placement = Placement::of(transport->rank(), transport->hosts());
  const int world_size = uses_mpi ? mpi::world_size() : 1;
  if (origin.size > 1 && world_size == 1) {
    throw CollectiveError(explain_lone_tasks(origin, mpi::library_name()));
  }
  // A job on a subset of MPI's world cannot tell what else runs on its hosts, so it is not
  // examined.
  const Findings findings =
      is_first && placement.size == world_size
          ? examine(Situation::here(environment, placement.local_size, threads))
          : Findings();
  auto runtime =
      std::make_shared<Runtime>(std::move(transport), environment, gpu::load_api, findings);
  supervisor.tell(Milestone::kInitialized);
  return runtime;
}

}  // namespace roundel
