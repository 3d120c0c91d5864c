#include "runtime/startup/world.hpp"

#include <cstdlib>
#include <fstream>
#include <numeric>

#include "common/loopback.hpp"
#include "ops/mpi/mpi_transport.hpp"
#include "runtime/base/log.hpp"
#include "runtime/startup/launch_errors.hpp"

namespace roundel {
namespace {

using Stage = StartupWatch::Stage;

std::vector<std::string> own_command() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

bool has_program_started_mpi() {
  const std::optional<MpiLibrary> loaded = MpiLibrary::already_loaded();
  return loaded && loaded->api->is_initialised();
}

// Open MPI 4 aborts in MPI_Init, with advice to rebuild it, unless it has Slurm's old libpmi.
void warn_of_missing_pmi(const Environment& environment, const LaunchInfo& launch,
                         const MpiLibrary& library, const Log& log) {
  if (launch.launcher_kind == LauncherKind::kSrun && launch.local_rank == 0 &&
      !environment.contains("PMIX_RANK") && !environment.contains("PMI_RANK") &&
      library.name().starts_with("Open MPI v4")) {
    log.write(Log::Level::kWarning,
              "srun has given MPI no way to find the other tasks, and Open MPI may now abort. Use "
              "`srun --mpi=pmix`, or `roundel run`");
  }
}

}  // namespace

World& World::get() {
  static auto* const world = new World;
  return *world;
}

std::unique_ptr<Transport> World::connect(const Membership& membership,
                                          const std::function<void()>& check_interrupt,
                                          const Progress& progress) {
  const Environment environment = current_environment();
  const LaunchInfo launch = LaunchInfo::of(environment);
  Environment changes = loopback_variables(launch, environment);
  changes.merge(variables_against_mpi(launch));
  for (const auto& [name, value] : changes) {
    setenv(name.c_str(), value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): as MPI_Init does
  }
  const auto enter = [&](Stage stage) { progress ? progress(stage) : void(); };
  const bool was_started = has_program_started_mpi();
  if (membership.communicator && !was_started) {
    throw UsageError(
        "comm is a communicator of an MPI library that Roundel does not know; use Open MPI or an "
        "MPI of MPICH's family, or pass a list of ranks");
  }
  // A launcher that we do not know may have given the program an MPI world all the same.
  const bool can_meet =
      launch.rendezvous.empty() ? launch.offers_mpi() || was_started : !was_started;
  if (launch.size > 1 && !can_meet)
    throw CollectiveError(explain_missing_mpi(launch, own_command()));
  if (!launch.offers_mpi() && !was_started) {
    enter(Stage::kOtherRanks);
    return connect_by_sockets(launch, membership, check_interrupt);
  }
  enter(Stage::kMpiInit);
  start_mpi(launch, environment);
  enter(was_started ? Stage::kOtherRanks : Stage::kFirstMessages);
  return mpi::connect(*mpi().api, membership, check_interrupt);
}

std::unique_ptr<Transport> World::connect_by_sockets(const LaunchInfo& launch,
                                                     const Membership& membership,
                                                     const std::function<void()>& check_interrupt) {
  size_ = std::max(launch.size, 1);
  const int rank = size_ > 1 ? launch.rank : 0;
  membership.check(rank, size_);
  std::vector<int> members = membership.world_ranks;
  if (members.empty()) {
    members.resize(static_cast<std::size_t>(size_));
    std::iota(members.begin(), members.end(), 0);
  }
  if (!rendezvous_) rendezvous_.emplace(launch.rendezvous, rank);
  return net::make_socket_transport(rendezvous_->meet(members, check_interrupt));
}

void World::start_mpi(const LaunchInfo& launch, const Environment& environment) {
  const MpiLibrary& library = mpi();
  if (launch.size > 1 &&
      family_required_by(launch.launcher_kind).value_or(library.family) != library.family) {
    throw CollectiveError(explain_mixed_families(launch, library.name(), library.origin()));
  }
  const Settings settings = Settings::read(environment);
  const mpi::Api& api = *library.api;
  if (!api.is_initialised())
    warn_of_missing_pmi(environment, launch, library, Log(settings, launch.rank));
  mpi::start(api, settings.mpi_threads_disable == 0);
  size_ = api.size(api.world());
  if (launch.size > 1 && size_ == 1)
    throw CollectiveError(explain_lone_tasks(launch, library.name(), library.origin()));
}

const MpiLibrary& World::mpi() {
  const std::lock_guard lock(loading_);
  if (!mpi_) mpi_ = MpiLibrary::load(current_environment());
  return *mpi_;
}

bool World::has_mpi() {
  const LaunchInfo launch = LaunchInfo::of(current_environment());
  if (!launch.rendezvous.empty() && launch.size > 1) return false;
  try {
    mpi();
  } catch (const CollectiveError&) {
    return false;
  }
  return true;
}

}  // namespace roundel
