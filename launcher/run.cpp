#include "launcher/run.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "launcher/job/console.hpp"
#include "launcher/job/job.hpp"
#include "launcher/plan/command.hpp"
#include "launcher/plan/description.hpp"
#include "launcher/plan/job_environment.hpp"
#include "launcher/rank/setting.hpp"
#include "launcher/rank/supervisor.hpp"
#include "launcher/system/hardware.hpp"
#include "launcher/system/scratch_file.hpp"
#include "runtime/host/text.hpp"

namespace roundel::launcher {
namespace {

/// roundel.run() names a file here, for the rank that is to blame and what became of it.
constexpr const char* kVerdictVariable = "_ROUNDEL_VERDICT";

Hosts discover_hosts(const std::string& script, const Environment& environment) {
  const Captured answer = capture({"/bin/sh", "-c", script}, environment);
  if (answer.status != 0) {
    throw LaunchError(fmt::format("the host discovery script ended with status {}: {}",
                                  answer.status, trimmed(answer.errors)));
  }
  return parse_host_file(answer.output, "the host discovery script's output", Repeats::kAreIgnored);
}

void make_room_for_descriptors(rlim_t wanted) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (wanted > limit.rlim_max) {
    throw LaunchError(fmt::format("this job needs {} open files, and `ulimit -Hn` is {}", wanted,
                                  limit.rlim_max));
  }
  limit.rlim_cur = std::max(limit.rlim_cur, wanted);
  setrlimit(RLIMIT_NOFILE, &limit);
}

/// A shell leaves its loop only if the command has died of Ctrl-C, and not if it has exited.
void die_of_interrupt() {
  std::signal(SIGINT, SIG_DFL);
  raise(SIGINT);
  Signals::unblock_all();
}

class Runner {
 public:
  explicit Runner(Options options)
      : options_(std::move(options)),
        environment_(job_environment(current_environment(), options_)),
        this_host_(environment_),
        allocation_(Allocation::read(environment_, has_program("jsrun"))) {
    if (!options_.discovery_script.empty()) {
      options_.hosts = discover_hosts(options_.discovery_script, environment_);
    }
    unify_own_names();
    driver_ = choose_driver(options_, allocation_, environment_);
    environment_[kStarterVariable] = std::to_string(static_cast<int>(driver_.starter()));
    environment_[Invitation::kVariable] = "";  // each launch has its own
  }

  Outcome run() {
    for (const std::string& note : options_.notes) say(note);
    if (!driver_.note.empty()) say(driver_.note);
    if (!options_.ssh_arguments.empty() && driver_.name() != "mpirun") {
      say(fmt::format("the ssh flags have no effect: {} does not use ssh", driver_.name()));
    }
    if (needs_gpus_counted(options_, allocation_) && !options_.dry_run) count_gpus();
    const Layout layout =
        lay_out(options_, allocation_, [this](const Shares& hosts) { return survey(hosts); });
    if (!layout.note.empty()) say(layout.note);
    if (!options_.gpus.empty() && is_local(layout.shares)) check_gpus();
    if (!options_.dry_run) return launch(options_, layout.shares, kRankCommand);
    const std::string file = scratch_path();
    const Command command = plan(options_, layout.shares, kRankCommand, file);
    write_all(STDOUT_FILENO, describe_plan(driver_, options_, layout.shares, command, file));
    return {};
  }

 private:
  /// Among other hosts, Open MPI 4 knows this one only by its real name.
  void unify_own_names() {
    Hosts& hosts = options_.hosts;
    hosts = merge_aliases(std::move(hosts), [this](auto name) { return this_host_.is(name); });
    if (hosts.size() == 1 || allocation_.scheduler != Scheduler::kNone) return;
    for (Host& host : hosts) {
      if (this_host_.is(host.name)) host.name = own_host_name();
    }
  }

  [[nodiscard]] bool has_program(std::string_view name) const {
    return !find_program(name, value_of(environment_, "PATH")).empty();
  }

  [[nodiscard]] bool is_local(const Shares& shares) const {
    return std::all_of(shares.begin(), shares.end(),
                       [this](const Share& share) { return this_host_.is(share.host); });
  }

  [[nodiscard]] std::string scratch_path() const {
    const std::string_view folder = value_of(environment_, "TMPDIR");
    return fmt::format("{}/roundel-{}", folder.empty() ? "/tmp" : folder,
                       random_token().substr(0, 12));
  }

  void check_gpus() const {
    const Words visible = find_gpus(environment_);
    if (visible.empty()) say("--gpus names some, but no GPU is visible on this host");
    select_gpus(options_.gpus, visible);
  }

  void count_gpus() {
    Shares all;
    for (const Node& node : allocation_.nodes) all.push_back({node.name, 1, node.slots});
    const std::vector<Shape> shapes = survey(all);
    if (std::all_of(shapes.begin(), shapes.end(), [](Shape shape) { return shape.gpus == 0; }))
      return;
    for (std::size_t at = 0; at < shapes.size(); ++at) allocation_.nodes[at].gpus = shapes[at].gpus;
  }

  /// A login or launch node says nothing of the hosts that compute.
  [[nodiscard]] std::vector<Shape> survey(const Shares& hosts) const {
    if (is_local(hosts) || options_.dry_run) {
      Shape shape = shape_of_this_host(environment_);
      if (!is_local(hosts)) {
        say("a real run asks each host for its GPUs; this takes them to be like this one");
        if (shape.gpus == 0) shape.gpus = number_in(environment_, "SLURM_GPUS_ON_NODE").value_or(0);
      }
      return {hosts.size(), shape};
    }
    Options plain = options_;
    plain.command.clear();
    plain.binding_arguments.reset();
    plain.output_folder.clear();
    const Outcome outcome = launch(plain, hosts, kSurveyCommand);
    if (outcome.status != 0 || outcome.stopped_by != 0) {
      throw LaunchError("could not ask the hosts how many GPUs they have");
    }
    std::vector<Shape> shapes;
    shapes.reserve(hosts.size());
    for (const Hello& hello : outcome.hellos) shapes.push_back(hello.shape);
    return shapes;
  }

  [[nodiscard]] Command plan(const Options& options, const Shares& shares, const char* subcommand,
                             const std::string& file) const {
    const bool is_own_host_late =
        std::any_of(shares.begin() + 1, shares.end(),
                    [this](const Share& share) { return this_host_.is(share.host); });
    return command_for({driver_, options, allocation_, shares, environment_,
                        Words{own_path(), subcommand}, file, has_program("ssh"), is_own_host_late});
  }

  [[nodiscard]] Outcome launch(const Options& options, const Shares& shares,
                               const char* subcommand) const {
    const std::string path = scratch_path();
    const Command command = plan(options, shares, subcommand, path);
    if (options.verbose)
      write_all(STDERR_FILENO, describe_plan(driver_, options, shares, command, path));
    make_room_for_descriptors(count_ranks(shares) * (options.output_folder.empty() ? 1 : 3) + 64);
    std::optional<ScratchFile> file;
    if (!command.file.empty()) file.emplace(path, command.file);

    Lobby lobby(options, is_local(shares));
    Environment environment = environment_;
    environment[Invitation::kVariable] = lobby.invitation().text();
    for (const std::string& name : command.unset) environment.erase(name);
    for (const auto& [name, value] : command.set) environment[name] = value;

    std::error_code deleted;
    const Terminals terminals{isatty(STDOUT_FILENO) != 0, isatty(STDERR_FILENO) != 0};
    Start start = start_for(options, driver_, environment_, terminals);
    start.folder = std::filesystem::current_path(deleted);
    const int timeout = number_in(environment_, "ROUNDEL_START_TIMEOUT")
                            .value_or(number_in(environment_, "HOROVOD_START_TIMEOUT").value_or(0));
    return run_job({options, shares, driver_.name(), command.arguments, std::move(environment),
                    std::move(start), timeout},
                   std::move(lobby));
  }

  Options options_;
  Environment environment_;
  ThisHost this_host_;
  Allocation allocation_;
  Driver driver_;
};

}  // namespace

int run(Options options) {
  const std::string verdict(value_of(current_environment(), kVerdictVariable));
  // A notebook's kernel may be killed while it waits.
  if (!verdict.empty()) prctl(PR_SET_PDEATHSIG, SIGTERM);
  const Outcome outcome = Runner(std::move(options)).run();
  if (!verdict.empty() && outcome.failure) {
    std::ofstream(verdict) << outcome.failure->rank << ' ' << outcome.failure->message;
  }
  if (outcome.stopped_by == SIGINT && outcome.status == 128 + SIGINT) die_of_interrupt();
  return outcome.status;
}

}  // namespace roundel::launcher
