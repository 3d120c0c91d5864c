// The supervisor's event loop, and the parent process that relays signals to it.
//
// MPI launchers end a task with SIGKILL, which would orphan the rank's own children. So there are
// two processes. The task that the MPI launcher started only relays signals, and the supervisor is
// its child, in a session of its own. Whichever outlives the other kills what is left of the rank.
#include "launcher/rank/supervisor.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "common/milestone.hpp"
#include "launcher/errors.hpp"
#include "launcher/job/listener.hpp"
#include "launcher/rank/setup.hpp"
#include "launcher/rank/signal_relay.hpp"
#include "launcher/system/hardware.hpp"
#include "launcher/system/network.hpp"

namespace roundel::launcher {
namespace {

constexpr int kParentDied = SIGPWR;
constexpr std::chrono::seconds kGraceWithoutLauncher{2};
// How long to let a rank's leftover children, such as `tee`, exit by themselves.
constexpr std::chrono::seconds kWaitForLastOutput{1};
constexpr int kMostLastReads = 1000;

constexpr std::array<int, 6> kPassedOn{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/// The real-time signal as which the parent relays `number`. The kernel cannot merge it with a copy
/// that came directly, so the supervisor can tell the two apart.
int relayed(int number) { return SIGRTMIN + number; }

Resources find_resources(const Start& start, const Environment& environment) {
  const bool pins_to_gpus =
      start.shares_cores &&
      (!start.gpus.empty() || !visible_gpus(environment, count_gpu_devices()).empty());
  const Topology topology =
      Topology::load(pins_to_gpus ? Topology::Scope::kCoresAndGpus : Topology::Scope::kCores);
  const Cpus own = own_cpus();
  const auto is_ours = [&own](const Core& core) { return std::ranges::includes(own, core.cpus); };
  return {.cores = topology.cores_of(own),
          .host_cores = static_cast<int>(topology.cores_of(permitted_cpus()).size()),
          .is_whole_host = std::ranges::all_of(topology.cores, is_ours),
          .quota = cpu_quota(),
          .gpus = start.gpus.empty() ? Words() : find_gpus(environment),
          .usable_gpus = usable_gpus(topology.gpus)};
}

bool lacks_shared_folder(const Environment& environment) {
  const std::filesystem::path probe = value_of(environment, Hello::kProbeVariable);
  return !probe.empty() &&
         (access(probe.c_str(), F_OK) != 0 || access(probe.parent_path().c_str(), W_OK) != 0);
}

Descriptor bind_to(const std::string& name) {
  const SupervisorAddress address(name);
  Descriptor bound(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  checked(bind(bound.get(), address.get(), address.size), "bind");
  return bound;
}

/// The event loop of the process that is a rank's parent.
class Supervisor {
 public:
  explicit Supervisor(Signals signals) : signals_(std::move(signals)) {}

  int run(bool is_survey) {
    const std::optional<Start> start = connect_and_wait_for_start(is_survey);
    if (!start) return 1;
    if (is_survey) {
      report({});
    } else {
      try {
        start_rank(*start);
      } catch (const std::exception& error) {
        launcher_.send(MessageKind::kErrors, fmt::format("roundel: {}\n", error.what()));
        report({1, 0});
      }
    }
    while (!exit_) wait_for_rank();
    clean_up();
    launcher_.end_sending();
    // After a failure, wait until the launcher has closed the connection. If we exited now, the MPI
    // launcher would kill the other ranks, with no grace period.
    while (exit_->status() != 0 && !launcher_.has_ended() && !is_orphaned_) wait(kNever);
    return exit_->status();
  }

 private:
  std::optional<Start> connect_and_wait_for_start(bool is_survey) {
    const auto connect_info = ConnectInfo::parse(value_of(environment_, ConnectInfo::kVariable));
    if (!connect_info) throw BadInput("this subcommand is for `roundel run` to start");
    launcher_ = connect_to_launcher(*connect_info);
    const Hello hello{ROUNDEL_VERSION,
                      origin_.rank,
                      origin_.size,
                      own_host_name(),
                      origin_.rank == 0 && !is_survey ? free_port() : 0,
                      is_survey ? hardware_of_this_host(environment_) : Hardware(),
                      lacks_shared_folder(environment_)};
    launcher_.send(MessageKind::kHello, hello.encode());
    while (!launcher_.has_ended() && !was_interrupted_) {
      Poll poll;
      poll.on(launcher_.socket().get(), [this] { launcher_.read(); });
      poll.on(signals_.descriptor(), [this] { take_signals(); });
      poll.wait_until(kNever);
      if (const std::optional<Message> message = launcher_.next()) {
        return Start::decode(message->body);
      }
    }
    return {};
  }

  void start_rank(const Start& start) {
    grace_ = std::chrono::seconds(start.grace_seconds);
    RankSetup setup =
        plan_rank_setup(start, origin_, find_resources(start, environment_), environment_);
    if (!setup.cpus.empty()) pin_to(setup.cpus);
    milestones_ = bind_to(name_);
    setup.environment[kSupervisorVariable] = name_;
    if (origin_.local_rank == 0 && !start.folder.empty() &&
        access(start.folder.c_str(), X_OK) != 0) {
      launcher_.send(MessageKind::kErrors,
                     fmt::format("roundel: {} has no folder {}, so its ranks start in another\n",
                                 own_host_name(), start.folder));
    }
    // C's stdout holds back lines that go to a pipe.
    Pipe output = Pipe::open_terminal(start.columns, start.rows);
    Pipe errors =
        start.errors_go_to_terminal ? Pipe::open_terminal(start.columns, start.rows) : Pipe::open();
    rank_ = spawn({start.command, std::move(setup.environment), STDIN_FILENO, output.writer.get(),
                   errors.writer.get(), SIGKILL});
    output_ = std::move(output.reader);
    errors_ = std::move(errors.reader);
    handle_launcher_messages();
  }

  void wait_for_rank() {
    wait(std::min(kill_at_, relay_.next_due()));
    for (const int number : relay_.take_due(now())) signal_rank(number);
    if (now() >= kill_at_) kill_rank();
  }

  void clean_up() {
    // A wrapper script dies of a signal at once, while the program in it is still saving.
    if (is_ending_) kill_at_ = std::min(kill_at_, now() + grace_);
    while (is_ending_ && !was_killed_ && rank_ != 0 && kill(-rank_, 0) == 0) wait_for_rank();
    const Time deadline = now() + kWaitForLastOutput;
    while (has_open_streams() && now() < deadline) wait(deadline);
    kill_descendants();
    rank_ = 0;  // the number may now be given to another process
    // These reads are limited by count and not by time, since the launcher's reader may be slow.
    // Only a writer that could not be killed would outlast the count.
    for (int reads = 0; reads < kMostLastReads && has_open_streams(); ++reads) {
      if (!wait(now())) break;
    }
  }

  [[nodiscard]] bool has_open_streams() const { return output_.is_open() || errors_.is_open(); }

  bool wait(Time deadline) {
    Poll poll;
    poll.on(milestones_.get(), [this] { pass_on_milestones(); });
    poll.on(output_.get(), [this] { launcher_.send(MessageKind::kOutput, output_.read_some()); });
    poll.on(errors_.get(), [this] { launcher_.send(MessageKind::kErrors, errors_.read_some()); });
    poll.on(signals_.descriptor(), [this] { take_signals(); });
    poll.on(launcher_.has_ended() ? -1 : launcher_.socket().get(), [this] {
      launcher_.read();
      handle_launcher_messages();
    });
    return poll.wait_until(deadline);
  }

  void pass_on_milestones() {
    std::array<char, kLongestMilestone> text;
    for (ssize_t size = 0; (size = recv(milestones_.get(), text.data(), text.size(), 0)) > 0;) {
      is_failing_ = is_failing_ || static_cast<Milestone>(text[0]) == Milestone::kFailing;
      launcher_.send(MessageKind::kMilestone, {text.data(), static_cast<std::size_t>(size)});
    }
  }

  void handle_launcher_messages() {
    while (const std::optional<Message> message = launcher_.next()) {
      if (message->kind == MessageKind::kSignal) pass_on(message->body[0]);
      if (message->kind == MessageKind::kNewHosts && !new_hosts_flag_.is_open()) {
        new_hosts_flag_ = bind_to(name_ + std::string(kNewHostsSuffix));
      }
    }
    if (launcher_.has_ended()) end_rank(kGraceWithoutLauncher);
  }

  void take_signals() {
    while (const std::optional<int> received = signals_.take()) {
      const int number = *received;
      if (number == SIGCHLD) {
        if (const std::optional<Exit> ended = reap(rank_)) report(*ended);
        // Report a stop here, since other ranks notice one only while they wait in a collective.
        if (rank_ != 0 && !exit_ && has_been_stopped(rank_) && !is_suspended_) {
          launcher_.send(MessageKind::kErrors, "roundel: a signal has stopped this rank\n");
        }
      } else if (number == kParentDied) {
        is_orphaned_ = true;
        end_rank(grace_);
      } else if (number >= SIGRTMIN) {
        was_interrupted_ = was_interrupted_ || !is_warning(number - SIGRTMIN);
        pass_on(number - SIGRTMIN);
      } else if (number != SIGPIPE) {
        // A signal that comes directly was sent to every process of the job, so the rank has it
        // too.
        relay_.note_delivery(number, now());
        if (!is_warning(number)) was_interrupted_ = is_ending_ = true;
      }
    }
  }

  void pass_on(int number) {
    if (number == SIGKILL) return kill_rank();
    if (number == SIGSTOP || number == SIGCONT) {
      is_suspended_ = number == SIGSTOP;
      return signal_rank(number);
    }
    if (number == SIGTERM && is_failing_ && !exit_) return;  // it is already exiting cleanly
    is_ending_ = is_ending_ || !is_warning(number);
    relay_.request(number, now());
  }

  void end_rank(std::chrono::seconds wait) {
    was_interrupted_ = true;
    if (!is_ending_) pass_on(SIGTERM);
    signal_rank(SIGCONT);
    kill_at_ = std::min(kill_at_, now() + wait);
  }

  void kill_rank() {
    signal_rank(SIGKILL);
    was_killed_ = true;
    kill_at_ = kNever;
  }

  void signal_rank(int number) const {
    if (rank_ == 0) return;
    // A scheduler's preemption signal goes to the main process only, since it would kill a loader's
    // workers.
    if (!is_warning(number)) kill(-rank_, number);
    if (is_warning(number) && !exit_) kill(rank_, number);
  }

  void report(Exit ended) {
    exit_ = ended;
    pass_on_milestones();
    launcher_.send(MessageKind::kExit, RankExit{ended, was_interrupted_}.encode());
  }

  Signals signals_;
  SignalRelay relay_;
  Environment environment_ = current_environment();
  LaunchInfo origin_ = LaunchInfo::of(environment_);
  Connection launcher_;
  Descriptor output_;
  Descriptor errors_;
  std::string name_ = "roundel-" + random_token();
  Descriptor milestones_;
  Descriptor new_hosts_flag_;
  pid_t rank_ = 0;
  std::optional<Exit> exit_;
  std::chrono::seconds grace_{0};
  Time kill_at_ = kNever;
  bool is_suspended_ = false;  // by the launcher
  bool is_failing_ = false;
  bool is_ending_ = false;
  bool was_interrupted_ = false;  // by somebody other than the launcher
  bool was_killed_ = false;
  bool is_orphaned_ = false;
};

/// The loop of the supervisor's parent, which is the MPI launcher's task. Returns the supervisor's
/// exit status.
int relay_signals_to(pid_t supervisor, Signals& signals) {
  std::optional<Exit> exit;
  while (!exit) {
    Poll poll;
    poll.on(signals.descriptor(), [&] {
      const int number = signals.take().value_or(SIGCHLD);
      if (std::count(kPassedOn.begin(), kPassedOn.end(), number) > 0)
        kill(supervisor, relayed(number));
      exit = reap(supervisor);
    });
    poll.wait_until(kNever);
  }
  kill_descendants();
  return exit->status();
}

}  // namespace

int supervise_rank(bool is_survey) {
  std::vector<int> numbers{SIGCHLD, SIGPIPE, kParentDied};
  for (const int number : kPassedOn) numbers.insert(numbers.end(), {number, relayed(number)});
  Signals signals(numbers);
  const pid_t task = getpid();
  become_subreaper();
  if (const pid_t child = checked(fork(), "fork"); child != 0)
    return relay_signals_to(child, signals);
  setsid();
  become_subreaper();
  prctl(PR_SET_PDEATHSIG, kParentDied);
  return getppid() == task ? Supervisor(std::move(signals)).run(is_survey) : 1;
}

}  // namespace roundel::launcher
