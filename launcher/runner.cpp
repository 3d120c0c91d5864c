#include "launcher/runner.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/job/console.hpp"
#include "launcher/loopback/preload.hpp"
#include "launcher/plan/command.hpp"
#include "launcher/plan/job_environment.hpp"
#include "launcher/rank/setup.hpp"
#include "launcher/rank/supervisor.hpp"
#include "launcher/system/scratch_file.hpp"

namespace roundel::launcher {
namespace {

std::string assignment(const Environment::value_type& variable) {
  return variable.first + "=" + join_shell_words({&variable.second, 1}) + " ";
}

/// The text that --dry-run prints. It never shows the value of a variable from the user's
/// environment.
std::string describe_plan(const MpiLauncher& mpi_launcher, const Options& options,
                          const HostShares& shares, const Command& command,
                          std::string_view file_path) {
  std::string text =
      fmt::format("{} on {}, started by {}{}{}\n", counted(count_ranks(shares), "rank"),
                  counted(shares.size(), "host"), mpi_launcher.name(),
                  mpi_launcher.version.empty() ? "" : " of " + mpi_launcher.version,
                  mpi_launcher.gives_mpi ? "" : ", without MPI");
  int first = 0;
  for (const HostShare& share : shares) {
    text += share.ranks == 1
                ? fmt::format("  {}: rank {}", share.host, first)
                : fmt::format("  {}: ranks {}-{}", share.host, first, first + share.ranks - 1);
    text += options.gpus.empty() ? "\n" : fmt::format(", GPUs {}\n", ranges_text(options.gpus));
    first += share.ranks;
  }

  text += "Command:\n  ";
  if (!command.unset.empty()) text += "env ";
  for (const std::string& name : command.unset) text += fmt::format("-u {} ", name);
  for (const auto& variable : command.set) text += assignment(variable);
  text += join_shell_words(command.arguments) + "\n";
  if (!command.file.empty()) {
    text += fmt::format("{} holds:\n", file_path);
    for (const auto line : split(trimmed(command.file), '\n')) text += fmt::format("  {}\n", line);
  }
  if (options.command.empty()) return text;
  text += "Each rank runs:\n  ";
  for (const auto& variable : options.variables) text += assignment(variable);
  return text + join_shell_words(options.command) + "\n";
}

/// The start timeout of an elastic job. A host may be down, and the MPI launcher may then wait for
/// ever.
constexpr int kElasticStartSeconds = 120;

}  // namespace

Runner::Runner(Options options)
    : options_(std::move(options)),
      environment_(job_environment(current_environment(), options_)),
      this_host_(environment_),
      allocation_(Allocation::read(environment_, has_program("jsrun"))) {
  unify_own_names();
  keep_first_hosts();
  use(choose_mpi_launcher(options_, allocation_, environment_, knows_only_this_host()));
  environment_[ConnectInfo::kVariable] = "";  // each launch has its own
}

void Runner::use(MpiLauncher mpi_launcher) {
  mpi_launcher_ = std::move(mpi_launcher);
  environment_[kLauncherKindVariable] =
      std::to_string(static_cast<int>(mpi_launcher_.launcher_kind()));
}

Layout Runner::layout() {
  if (needs_gpus_counted(options_, allocation_) && !options_.dry_run) count_gpus();
  return lay_out(options_, allocation_, [this](const HostShares& hosts) { return survey(hosts); });
}

Outcome Runner::run(JobHook* hook) {
  if (!options_.is_restart) say_notes();
  const auto [shares, note] = layout();
  if (!note.empty()) say(note);
  if (!options_.gpus.empty() && is_local(shares)) check_gpus();
  if (!options_.dry_run) return launch(options_, shares, kRankCommand, hook);
  const std::string file = scratch_path();
  const Command command = plan(options_, shares, kRankCommand, file);
  write_all(STDOUT_FILENO, describe_plan(mpi_launcher_, options_, shares, command, file));
  return {};
}

Outcome Runner::try_hosts() { return run_survey(layout().shares); }

bool Runner::stays_on_this_host() const {
  return options_.discovery_script.empty() && knows_only_this_host();
}

bool Runner::knows_only_this_host() const {
  const auto is_here = [this](const auto& host) { return this_host_.is(host.name); };
  return options_.hosts.empty() ? std::ranges::all_of(allocation_.nodes, is_here)
                                : std::ranges::all_of(options_.hosts, is_here);
}

void Runner::say_notes() const {
  for (const std::string& note : options_.notes) say(note);
  if (!mpi_launcher_.note.empty()) say(mpi_launcher_.note);
  if (!options_.ssh_arguments.empty() && mpi_launcher_.name() != "mpirun" &&
      mpi_launcher_.kind != MpiLauncher::Kind::kLocal) {
    say(fmt::format("the ssh flags have no effect: {} does not use ssh", mpi_launcher_.name()));
  }
}

Outcome Runner::run_survey(const HostShares& hosts) const {
  Options plain = options_;
  plain.command.clear();
  plain.binding_arguments.reset();
  plain.output_folder.clear();
  return launch(plain, hosts, kSurveyCommand, nullptr);
}

/// Merges the names by which the user has listed this host. In a list with other hosts, Open MPI 4
/// knows this one only by its real name.
void Runner::unify_own_names() {
  Hosts& hosts = options_.hosts;
  hosts = merge_aliases(std::move(hosts), [this](auto name) { return this_host_.is(name); });
  if (hosts.size() == 1 || allocation_.scheduler != Scheduler::kNone) return;
  for (Host& host : hosts) {
    if (this_host_.is(host.name)) host.name = own_host_name();
  }
}

/// Applies --nnodes.
void Runner::keep_first_hosts() {
  if (!options_.host_count) return;
  Hosts& hosts = options_.hosts;
  const auto wanted = static_cast<std::size_t>(*options_.host_count);
  const std::size_t known =
      hosts.empty() ? std::max<std::size_t>(allocation_.nodes.size(), 1) : hosts.size();
  if (wanted > known) {
    throw BadInput(fmt::format(
        "--nnodes is {}, but the job has {}. `roundel run` is started once, and starts the ranks "
        "on every host: name them with -H, or run it in a batch job",
        wanted, counted(known, "host")));
  }
  if (wanted == known) return;
  for (std::size_t at = hosts.size(); at < wanted; ++at)
    hosts.push_back({allocation_.nodes[at].name, {}});
  hosts.resize(wanted);
}

bool Runner::has_program(std::string_view name) const {
  return !find_program(name, value_of(environment_, "PATH")).empty();
}

bool Runner::is_local(const HostShares& shares) const {
  return std::all_of(shares.begin(), shares.end(),
                     [this](const HostShare& share) { return this_host_.is(share.host); });
}

/// Whether mpirun starts every rank by itself, so that it can be confined to loopback. Slurm's node
/// name does not count as this host's, since mpirun would take it for a remote host.
bool Runner::needs_no_network(const Options& options, const HostShares& shares) const {
  const bool wants_network = !options.interfaces.empty() && options.interfaces != Words{"lo"};
  return mpi_launcher_.name() == "mpirun" && !wants_network && shares.size() == 1 &&
         ThisHost(Environment()).is(shares[0].host);
}

std::string Runner::scratch_path() const {
  const std::string_view folder = value_of(environment_, "TMPDIR");
  return fmt::format("{}/roundel-{}", folder.empty() ? "/tmp" : folder,
                     random_token().substr(0, 12));
}

void Runner::check_gpus() const {
  const Words visible = find_gpus(environment_);
  if (visible.empty())
    say("--gpus was given, but no GPU is visible on this host. Check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES");
  select_gpus(options_.gpus, visible);
}

void Runner::count_gpus() {
  HostShares all;
  for (const Node& node : allocation_.nodes) all.push_back({node.name, 1, node.slots});
  // The survey uses srun even if the job uses mpirun. mpirun's job step leaves its own node out,
  // and so needs these very counts to ask for its GPUs.
  Runner by_srun = *this;
  const std::string srun = find_program("srun", value_of(environment_, "PATH"));
  if (!srun.empty())
    by_srun.use({.kind = MpiLauncher::Kind::kSrun, .program = srun, .plugin = "none"});
  const std::vector<Hardware> surveyed = by_srun.survey(all);
  if (std::all_of(surveyed.begin(), surveyed.end(),
                  [](Hardware hardware) { return hardware.gpus == 0; }))
    return;
  for (std::size_t at = 0; at < surveyed.size(); ++at)
    allocation_.nodes[at].gpus = surveyed[at].gpus;
}

std::vector<Hardware> Runner::survey(const HostShares& hosts) const {
  if (is_local(hosts) || options_.dry_run) {
    Hardware hardware = hardware_of_this_host(environment_);
    if (!is_local(hosts)) {
      say("this dry run assumes that every host has the same GPUs as this one; a real run asks "
          "each host");
      if (hardware.gpus == 0)
        hardware.gpus = number_in(environment_, "SLURM_GPUS_ON_NODE").value_or(0);
    }
    return {hosts.size(), hardware};
  }
  const Outcome outcome = run_survey(hosts);
  if (outcome.status != 0 || outcome.stopped_by != 0) {
    throw LaunchError(
        "could not ask the hosts how many GPUs they have. Check that each one is reachable and has "
        "Roundel installed at the same path");
  }
  std::vector<Hardware> surveyed;
  surveyed.reserve(hosts.size());
  for (const Hello& hello : outcome.hellos) surveyed.push_back(hello.hardware);
  return surveyed;
}

Command Runner::plan(const Options& options, const HostShares& shares, const char* subcommand,
                     const std::string& file) const {
  const auto own = std::ranges::find_if(
      shares, [this](const HostShare& share) { return this_host_.is(share.host); });
  return command_for({mpi_launcher_, options, allocation_, shares, environment_,
                      Words{own_path(), subcommand}, file, has_program("ssh"),
                      own == shares.end() ? "" : own->host});
}

Outcome Runner::launch(const Options& options, const HostShares& shares, const char* subcommand,
                       JobHook* hook) const {
  const std::string path = scratch_path();
  const Command command = plan(options, shares, subcommand, path);
  if (options.verbose)
    write_all(STDERR_FILENO, describe_plan(mpi_launcher_, options, shares, command, path));
  const auto ranks = static_cast<std::size_t>(count_ranks(shares));
  const auto budget = DescriptorBudget::claim(ranks, !options.output_folder.empty(),
                                              hook != nullptr ? hook->descriptors_needed() : 0);
  std::optional<ScratchFile> file;
  if (!command.file.empty()) file.emplace(path, command.file);

  Listener listener(options, is_local(shares), ranks, budget.clients);
  Environment environment = environment_;
  environment[ConnectInfo::kVariable] = listener.connect_info().text();
  for (const std::string& name : command.unset) environment.erase(name);
  for (const auto& [name, value] : command.set) environment[name] = value;

  std::error_code deleted;
  const Terminals terminals{isatty(STDOUT_FILENO) != 0, isatty(STDERR_FILENO) != 0};
  Start start = start_for(options, mpi_launcher_, environment_, terminals);
  start.folder = std::filesystem::current_path(deleted);
  std::optional<LoopbackPreload> preload;
  if (needs_no_network(options, shares)) start.preload = preload.emplace().add_to(environment);
  int timeout = number_in(environment_, "ROUNDEL_START_TIMEOUT")
                    .value_or(number_in(environment_, "HOROVOD_START_TIMEOUT").value_or(0));
  if (timeout == 0 && options.is_elastic()) timeout = kElasticStartSeconds;
  return run_job({options, shares, mpi_launcher_.name(), command.arguments, std::move(environment),
                  std::move(start), budget, timeout, hook},
                 std::move(listener));
}

}  // namespace roundel::launcher
