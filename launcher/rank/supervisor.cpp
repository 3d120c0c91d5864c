#include "launcher/rank/supervisor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <span>

#include "common/mpi_search.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/job/listener.hpp"
#include "launcher/rank/file_watch.hpp"
#include "launcher/rank/milestone_socket.hpp"
#include "launcher/rank/setup.hpp"
#include "launcher/rank/signal_relay.hpp"
#include "launcher/rank/task.hpp"
#include "launcher/rank/wind_down.hpp"
#include "launcher/system/hardware.hpp"
#include "launcher/system/network.hpp"

namespace roundel::launcher {
namespace {

constexpr int kParentDied = SIGPWR;
constexpr std::chrono::milliseconds kLookInterval{200};  // between looks for work under way
constexpr std::chrono::seconds kAncestorInterval{1};     // between looks for a stopped ancestor
// How long to let a rank's leftover children, such as `tee`, exit by themselves.
constexpr std::chrono::seconds kWaitForLastOutput{1};
// How long to stay after a rank's success, in case the launcher reports that the job has failed.
// It is longer than the launcher's kWaitForCause.
constexpr std::chrono::seconds kWaitForNews{2};
constexpr int kMostLastReads = 1000;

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

/// Makes mpi4py load the same MPI library as Roundel. By itself it prefers one that pip installed,
/// even under the site's mpirun.
void give_mpi4py_our_library(Environment& environment) {
  if (!LaunchInfo::of(environment).offers_mpi()) return;
  Words files;
  for (MpiCandidate& candidate : list_mpi_candidates(environment, own_path()))
    files.push_back(std::move(candidate.file));
  environment.try_emplace("MPI4PY_LIBMPI", fmt::format("{}", fmt::join(files, ":")));
}

bool lacks_shared_folder(const Environment& environment) {
  const std::filesystem::path probe = value_of(environment, Hello::kProbeVariable);
  return !probe.empty() &&
         (access(probe.c_str(), F_OK) != 0 || access(probe.parent_path().c_str(), W_OK) != 0);
}

std::string describe_processes(const std::vector<ProcessInfo>& processes) {
  constexpr std::size_t kMostNamed = 4;
  Words names;
  for (const ProcessInfo& process :
       std::span(processes).first(std::min(processes.size(), kMostNamed))) {
    names.push_back(process.describe());
  }
  if (processes.size() > kMostNamed) {
    names.push_back(fmt::format("and {} more", processes.size() - kMostNamed));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

/// The event loop of the process that is a rank's parent.
class Supervisor {
 public:
  Supervisor(Signals signals, SegmentFolder segments)
      : signals_(std::move(signals)), segments_(std::move(segments)) {}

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
    // launcher would kill the other ranks, with no grace period. A rank that has caught a peer's
    // failure may exit with 0 before the launcher tells us of it.
    const Time news_ends = now() + kWaitForNews;
    while (!launcher_.has_ended() && !is_orphaned_) {
      const bool has_failed = exit_->status() != 0 || wind_down_;
      if (!has_failed && now() >= news_ends) break;
      wait(has_failed ? kNever : news_ends);
    }
    return exit_->status();
  }

 private:
  std::optional<Start> connect_and_wait_for_start(bool is_survey) {
    const auto connect_info = ConnectInfo::parse(value_of(environment_, ConnectInfo::kVariable));
    if (!connect_info) throw BadInput("this subcommand is internal; use `roundel run`");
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
    give_mpi4py_our_library(setup.environment);
    setup.environment[kSupervisorVariable] = milestones_.address();
    if (origin_.local_rank == 0 && !start.folder.empty() &&
        access(start.folder.c_str(), X_OK) != 0) {
      launcher_.send(MessageKind::kErrors,
                     fmt::format("roundel: {} has no folder {}, so its ranks start in another "
                                 "working directory. Relative paths may not work there\n",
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

  /// One iteration of the event loop, followed by the timed actions that are due.
  void wait_for_rank() {
    wait(std::min({kill_at_, relay_.next_due(), look_at_}));
    if (now() >= look_at_) {
      look_at_ = now() + (wind_down_ ? kLookInterval : kAncestorInterval);
      if (wind_down_ && !was_killed_) go_on_winding_down(*wind_down_);
      resume_ancestors();
    }
    for (const int number : relay_.take_due(now())) signal_rank(number);
    if (now() >= kill_at_) kill_rank();
  }

  /// After the rank has exited: gives the processes that it has left time to finish, kills them,
  /// and relays the last output.
  void clean_up() {
    // A signal kills a wrapper script at once, so wait for the program inside it to finish saving.
    if (is_ending_) kill_at_ = std::min(kill_at_, now() + grace_);
    while (is_ending_ && !was_killed_ && rank_ != 0 && kill(-rank_, 0) == 0) wait_for_rank();
    const Time begun = now();
    while ((has_open_streams() && now() < begun + kWaitForLastOutput) ||
           (!was_killed_ && now() < begun + grace_ && !find_work().empty())) {
      launcher_.send(MessageKind::kWaiting, {});
      wait(now() + kLookInterval);
    }
    if (const std::vector<ProcessInfo> left = kill_descendants(); !left.empty()) {
      note("left these processes running, so they have been killed: " + describe_processes(left));
    }
    segments_.remove();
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
    poll.on(milestones_.descriptor(), [this] { pass_on_milestones(); });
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
    while (const std::optional<std::string> milestone = milestones_.next()) {
      launcher_.send(MessageKind::kMilestone, *milestone);
    }
  }

  void handle_launcher_messages() {
    while (const std::optional<Message> message = launcher_.next()) {
      if (message->kind == MessageKind::kSignal) pass_on(message->body[0]);
      if (message->kind == MessageKind::kNewHosts) milestones_.raise(Flag::kNewHosts);
      if (message->kind == MessageKind::kWindDown) {
        signal_rank(SIGCONT);
        const std::chrono::milliseconds wait(whole_number(message->body).value_or(0));
        wind_down_.emplace(now(), wait, grace_);
        look_at_ = now();
      }
    }
    if (launcher_.has_ended()) end_rank();
  }

  /// Describes what the rank, or a process that it has left behind, is busy with, such as writing a
  /// checkpoint. Empty if they are idle.
  std::string find_work() {
    // A process that outlives the rank and reads files is likely to be uploading its results.
    if (exit_) return list_descendants().empty() ? "" : files_.look(FileWatch::Access::kAny);
    const std::string files = files_.look(FileWatch::Access::kWriting);
    const std::string threads = milestones_.ask_for_work();
    return threads.empty() || files.empty() ? threads + files : threads + " and " + files;
  }

  /// Sends the rank of a failed job SIGTERM or SIGKILL, if one is due.
  void go_on_winding_down(WindDown& wind_down) {
    launcher_.send(MessageKind::kWaiting, {});
    const std::string work = find_work();
    const int due = wind_down.take_due(!work.empty(), now());
    if (due == 0) return;
    // With no grace period the rank has had no time to say what it is doing, so nothing is
    // reported.
    const bool is_news = !work.empty() && grace_.count() > 0;
    if (is_news && !std::exchange(has_named_work_, true)) {
      note("is being ended: " + describe_cut(work, grace_.count()));
    }
    pass_on(due);
  }

  /// Sends SIGCONT to our parent or grandparent (mpirun or its daemon) if it is found stopped twice
  /// in a row, since no rank can finalise MPI without them. This does not undo a scheduler's
  /// suspension of the job, which stops this process too.
  void resume_ancestors() {
    const ProcessInfo task = ProcessInfo::read(getppid()).value_or(ProcessInfo());
    const ProcessInfo starter = ProcessInfo::read(task.parent).value_or(ProcessInfo());
    const ProcessInfo& suspect = task.state == 'T' ? task : starter;
    const pid_t stopped = suspect.state == 'T' && !is_orphaned_ ? suspect.id : 0;
    if (std::exchange(stopped_ancestor_, stopped) == stopped && stopped != 0 &&
        kill(stopped, SIGCONT) == 0) {
      note(fmt::format("needs {}, which a signal had stopped, so it has been continued",
                       suspect.describe()));
    }
  }

  void note(std::string_view message) const { launcher_.send(MessageKind::kNote, message); }

  void take_signals() {
    while (const std::optional<int> received = signals_.take()) {
      const int number = *received;
      if (number == SIGCHLD) {
        if (const std::optional<Exit> ended = reap(rank_)) report(*ended);
        // Report a stop here, since other ranks notice one only while they wait in a collective.
        if (rank_ != 0 && !exit_ && has_been_stopped(rank_) && !is_suspended_) {
          launcher_.send(MessageKind::kErrors,
                         "roundel: a signal has stopped this rank; send it SIGCONT to resume it\n");
        }
      } else if (number == kParentDied) {
        is_orphaned_ = true;
        end_rank();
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

  /// Delivers a signal to the rank. Most go through SignalRelay, which drops duplicates.
  void pass_on(int number) {
    if (number == SIGKILL) return kill_rank();
    if (number == SIGSTOP || number == SIGCONT) {
      is_suspended_ = number == SIGSTOP;
      return signal_rank(number);
    }
    if (number == SIGTERM && milestones_.is_failing() && !exit_)
      return;  // it is already exiting cleanly
    is_ending_ = is_ending_ || !is_warning(number);
    relay_.request(number, now());
  }

  /// Ends the rank because the launcher or our parent has gone.
  void end_rank() {
    was_interrupted_ = true;
    if (!is_ending_) pass_on(SIGTERM);
    signal_rank(SIGCONT);
    kill_at_ = std::min(kill_at_, now() + grace_);
  }

  void kill_rank() {
    if (!exit_) signal_rank(SIGKILL);  // otherwise clean_up() kills and names the leftovers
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

  /// Tells the launcher how the rank ended, after any milestones that are still unread.
  void report(Exit ended) {
    exit_ = ended;
    pass_on_milestones();
    launcher_.send(MessageKind::kExit, RankExit{ended, was_interrupted_}.encode());
  }

  Signals signals_;
  SegmentFolder segments_;
  SignalRelay relay_;
  Environment environment_ = current_environment();
  LaunchInfo origin_ = LaunchInfo::of(environment_);
  Connection launcher_;
  Descriptor output_;
  Descriptor errors_;
  MilestoneSocket milestones_;
  FileWatch files_;
  std::optional<WindDown> wind_down_;
  pid_t rank_ = 0;
  std::optional<Exit> exit_;
  std::chrono::seconds grace_{0};
  Time kill_at_ = kNever;
  Time look_at_ = now() + kAncestorInterval;
  pid_t stopped_ancestor_ = 0;
  bool is_suspended_ = false;  // by the launcher
  bool has_named_work_ = false;
  bool is_ending_ = false;
  bool was_interrupted_ = false;  // by somebody other than the launcher
  bool was_killed_ = false;
  bool is_orphaned_ = false;
};

}  // namespace

int supervise_rank(bool is_survey) {
  std::vector<int> numbers{SIGCHLD, SIGPIPE, kParentDied};
  for (const int number : kPassedOn) numbers.insert(numbers.end(), {number, relayed(number)});
  Signals signals(numbers);
  const pid_t task = getpid();
  become_subreaper();
  const SegmentFolder segments;
  if (const pid_t child = checked(fork(), "fork"); child != 0) {
    const int status = relay_signals_to(child, signals);
    segments.remove();
    return status;
  }
  setsid();
  become_subreaper();
  prctl(PR_SET_PDEATHSIG, kParentDied);
  const int status =
      getppid() == task ? Supervisor(std::move(signals), segments).run(is_survey) : 1;
  segments.remove();
  if (getppid() == task) kill(task, SIGCONT);  // if it is stopped, it cannot pass our status on
  return status;
}

}  // namespace roundel::launcher
