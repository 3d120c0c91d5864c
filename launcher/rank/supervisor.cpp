// Drivers end a task with SIGKILL, which would orphan the rank's own children. So there are two
// processes: the driver's task only passes signals on, and the supervisor proper is its child, in a
// session of its own. Whichever outlives the other clears up.
#include "launcher/rank/supervisor.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>

#include <csignal>

#include "launcher/errors.hpp"
#include "launcher/job/lobby.hpp"
#include "launcher/rank/setting.hpp"
#include "launcher/system/hardware.hpp"
#include "launcher/system/network.hpp"
#include "runtime/host/milestone.hpp"

namespace roundel::launcher {
namespace {

constexpr int kTaskHasGone = SIGPWR;
constexpr std::chrono::seconds kGraceWithoutLauncher{2};
// For helpers, such as a `tee`, that end by themselves once the rank has.
constexpr std::chrono::seconds kWaitForLastOutput{1};

Resources find_resources(const Start& start, const Environment& environment) {
  return {cores_of(own_cpus()), static_cast<int>(cores_of(permitted_cpus()).size()),
          static_cast<int>(online_cpus().size()), cpu_quota(),
          start.gpus.empty() ? Words() : find_gpus(environment)};
}

class Supervisor {
 public:
  Supervisor(Signals signals, pid_t task) : signals_(std::move(signals)), task_(task) {}

  int run(bool is_survey) {
    const std::optional<Start> start = call_in(is_survey);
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
    while (!exit_) {
      wait(kill_at_);
      if (now() < kill_at_) continue;
      signal_rank(SIGKILL);
      kill_at_ = kNever;
    }
    for (const Time deadline = now() + kWaitForLastOutput;
         has_open_streams() && now() < deadline;) {
      wait(deadline);
    }
    kill_descendants();
    for (const Time deadline = now() + kWaitForLastOutput;
         has_open_streams() && now() < deadline && wait(now());) {
    }
    launcher_.end_sending();
    // The driver answers a failure by killing the other ranks, which is the launcher's to do.
    while (status_ != 0 && !launcher_.has_ended() && !is_orphaned_) wait(kNever);
    return status_;
  }

 private:
  std::optional<Start> call_in(bool is_survey) {
    const auto invitation = Invitation::parse(value_of(environment_, Invitation::kVariable));
    if (!invitation) throw BadInput("this subcommand is for `roundel run` to start");
    launcher_ = call_launcher(*invitation);
    const Hello hello{ROUNDEL_VERSION,
                      origin_.rank,
                      origin_.size,
                      own_host_name(),
                      origin_.rank == 0 && !is_survey ? free_port() : 0,
                      is_survey ? shape_of_this_host(environment_) : Shape()};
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
    RankSetting setting =
        settle_rank(start, origin_, find_resources(start, environment_), environment_);
    if (!setting.cpus.empty()) pin_to(setting.cpus);
    setting.environment[kSupervisorVariable] = listen_for_milestones();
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
    rank_ = spawn({start.command, std::move(setting.environment), STDIN_FILENO, output.writer.get(),
                   errors.writer.get(), SIGKILL});
    output_ = std::move(output.reader);
    errors_ = std::move(errors.reader);
    obey_launcher();
  }

  std::string listen_for_milestones() {
    std::string name = "roundel-" + random_token();
    const SupervisorAddress address(name);
    milestones_ = Descriptor(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    checked(bind(milestones_.get(), address.get(), address.size), "bind");
    return name;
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
      obey_launcher();
    });
    return poll.wait_until(deadline);
  }

  void pass_on_milestones() {
    for (char milestone = 0; recv(milestones_.get(), &milestone, 1, 0) == 1;) {
      launcher_.send(MessageKind::kMilestone, {&milestone, 1});
    }
  }

  void obey_launcher() {
    while (const std::optional<Message> message = launcher_.next()) {
      if (message->kind == MessageKind::kSignal) signal_rank(message->body[0]);
    }
    if (launcher_.has_ended()) end_rank(kGraceWithoutLauncher);
  }

  void take_signals() {
    while (const auto received = signals_.take()) {
      const int number = received->number;
      if (number == SIGCHLD) {
        if (const std::optional<Exit> ended = reap(rank_)) report(*ended);
      } else if (number == kTaskHasGone) {
        is_orphaned_ = true;
        end_rank(grace_);
      } else if (number != SIGPIPE) {
        was_interrupted_ = was_interrupted_ || (number != SIGUSR1 && number != SIGUSR2);
        // Whoever signals this process directly signals them all.
        if (received->sender == task_) signal_rank(number);
      }
    }
  }

  void end_rank(std::chrono::seconds wait) {
    if (!std::exchange(was_interrupted_, true)) signal_rank(SIGTERM);
    signal_rank(SIGCONT);
    kill_at_ = std::min(kill_at_, now() + wait);
  }

  void signal_rank(int number) const {
    if (rank_ == 0 || exit_) return;
    // These two warn the program, and would end its data loaders.
    kill(number == SIGUSR1 || number == SIGUSR2 ? rank_ : -rank_, number);
  }

  void report(Exit ended) {
    exit_ = ended;
    status_ = ended.status();
    pass_on_milestones();
    launcher_.send(MessageKind::kExit, RankExit{ended, was_interrupted_}.encode());
  }

  Signals signals_;
  pid_t task_;
  Environment environment_ = current_environment();
  Origin origin_ = Origin::of(environment_);
  Connection launcher_;
  Descriptor output_;
  Descriptor errors_;
  Descriptor milestones_;
  pid_t rank_ = 0;
  std::optional<Exit> exit_;
  int status_ = 0;
  std::chrono::seconds grace_{0};
  Time kill_at_ = kNever;
  bool was_interrupted_ = false;
  bool is_orphaned_ = false;
};

int stand_in_for(pid_t supervisor, Signals& signals) {
  std::optional<Exit> exit;
  while (!exit) {
    Poll poll;
    poll.on(signals.descriptor(), [&] {
      const int number = signals.take().value_or(Signals::Received{SIGCHLD, 0}).number;
      if (number != SIGCHLD) kill(supervisor, number);
      exit = reap(supervisor);
    });
    poll.wait_until(kNever);
  }
  kill_descendants();
  return exit->status();
}

}  // namespace

int supervise_rank(bool is_survey) {
  Signals signals(
      {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGPIPE, kTaskHasGone});
  const pid_t task = getpid();
  adopt_orphans();
  if (const pid_t child = checked(fork(), "fork"); child != 0) return stand_in_for(child, signals);
  setsid();
  adopt_orphans();
  prctl(PR_SET_PDEATHSIG, kTaskHasGone);
  return getppid() == task ? Supervisor(std::move(signals), task).run(is_survey) : 1;
}

}  // namespace roundel::launcher
