#include "launcher/job/job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <utility>

#include "launcher/job/exit_summary.hpp"
#include "launcher/job/mpi_launcher_process.hpp"
#include "launcher/job/rendezvous.hpp"
#include "launcher/job/stderr_tail.hpp"

namespace roundel::launcher {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr seconds kStartWarningDelay{30};
constexpr seconds kReportWarningDelay{20};
// Both are measured from a rank's failure. The first is the longest that we wait to learn which
// rank failed first. After the second, ranks that are not busy saving get SIGKILL.
constexpr milliseconds kWaitForCause{1500};
constexpr milliseconds kTimeAfterFailure{3500};
constexpr seconds kWaitAfterSignal{5};        // for a process that has no reason to linger
constexpr seconds kWaitForLauncherExit{120};  // for the MPI launcher to exit after a success

std::vector<int> signals_to_handle() {
  std::vector<int> numbers = signals_to_end();
  numbers.insert(numbers.end(), {SIGCHLD, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGPIPE});
  return numbers;
}

/// The event loop of one launch. It waits for the supervisors, starts the ranks, relays their
/// output and our signals, and ends every rank if one fails.
class Job {
 public:
  Job(Launch launch, Listener listener)
      : launch_(std::move(launch)),
        size_(count_ranks(launch_.shares)),
        listener_(std::move(listener)),
        console_(launch_.options, size_, launch_.budget.output_files),
        status_table_(launch_.shares),
        rendezvous_(size_, launch_.budget.connections),
        stderr_tail_(size_),
        mpi_launcher_(launch_.mpi_launcher_arguments, launch_.mpi_launcher_environment,
                      !launch_.start.command.empty(), console_) {
    job_end_.mpi_launcher = launch_.mpi_launcher_name;
  }

  Outcome run() && {
    wait_for_supervisors();
    if (!is_ending_) supervise();
    mpi_launcher_.check();
    const bool was_launcher_killed = mpi_launcher_.exit().value_or(Exit()).signal != 0;
    wait_for_mpi_launcher();
    console_.finish();
    // If mpirun is killed, MPI ends the ranks, and their exits may reach us before mpirun's does.
    // The failure is then mpirun's, and no rank is blamed.
    const std::optional<Failure> failure = status_table_.first_failure();
    if (failure && !has_lost_mpi_launcher_ && (failure->is_ranks_own || !was_launcher_killed)) {
      job_end_.failure = failure;
    }
    job_end_.mpi_launcher_status = mpi_launcher_.exit().value_or(Exit()).status();
    job_end_.is_restarting = status_table_.is_restarting();
    if (job_end_.signal == 0) add_failure_hints();
    const ExitSummary summary = summarize_exit(job_end_);
    for (const std::string& line : summary.lines) console_.note(line);
    return {.status = summary.status,
            .failure = job_end_.failure,
            .hellos = std::move(rendezvous_.hellos),
            .stopped_by = job_end_.signal,
            .shares = launch_.shares,
            .has_started = job_end_.has_started,
            .has_had_signal = has_had_warning_ || is_cancelled_ || status_table_.is_preempted(),
            .is_cancelled = is_cancelled_ || job_end_.signal != 0,
            .is_for_new_hosts = job_end_.is_restarting,
            .lacks_shared_folder = lacks_shared_folder_,
            .lost_ranks = status_table_.lost_ranks()};
  }

 private:
  /// Adds what may explain a failure: ranks that skipped shutdown(), and the last output of a
  /// failed rank that reported no exception.
  void add_failure_hints() {
    Words& hints = job_end_.hints;
    hints.push_back(status_table_.describe_unclean_exits());
    const std::optional<Failure>& failure = job_end_.failure;
    if (!failure || !failure->error.empty() || size_ == 1) return;
    hints.push_back(stderr_tail_.describe(failure->rank));
    if (!launch_.start.rendezvous.empty() && stderr_tail_.mentions_mpi_init(failure->rank))
      hints.emplace_back(
          "this job was started without MPI, but the program seems to call it; add --mpi");
  }

  /// One iteration of the event loop, which also handles signals and the MPI launcher's streams.
  void wait(Poll& poll, Time deadline) {
    poll.on(signals_.descriptor(), [this] {
      while (const std::optional<int> number = signals_.take()) on_signal(*number);
    });
    mpi_launcher_.watch(poll);
    poll.wait_until(std::min(deadline, console_.flush()));
  }

  /// Waits until every supervisor has connected, or the launch has failed. No rank starts unless
  /// all can.
  void wait_for_supervisors() {
    const Listener::Admit admit = [this](Connection connection, const Hello& hello) {
      lacks_shared_folder_ = lacks_shared_folder_ || hello.lacks_shared_folder;
      std::string objection = rendezvous_.admit(std::move(connection), hello);
      objection.empty() ? status_table_.note_connected(hello.rank, hello.host)
                        : fail_launch(std::move(objection));
    };
    const Time begun = now();
    const Time limit = launch_.start_timeout > 0 ? begun + seconds(launch_.start_timeout) : kNever;
    seconds warning_delay = kStartWarningDelay;
    while (!rendezvous_.is_complete() && !is_ending_) {
      Poll poll;
      const Time watch_at = listener_->watch(poll, admit);
      wait(poll, std::min({limit, begun + warning_delay, watch_at}));
      if (rendezvous_.is_complete() || is_ending_) break;
      if (const std::optional<Exit>& exit = mpi_launcher_.exit()) {
        fail_launch(fmt::format("{} ended with status {} before it had started {}{}",
                                launch_.mpi_launcher_name, exit->status(),
                                status_table_.describe_unconnected(), advice()));
      } else if (now() >= limit) {
        fail_launch(slow_start_message(launch_.start_timeout) +
                    ". The launch has timed out; to wait longer, raise --start-timeout");
      } else if (now() >= begun + warning_delay) {
        console_.note(slow_start_message(warning_delay.count()));
        warning_delay *= 2;
      }
    }
    listener_.reset();
  }

  [[nodiscard]] std::string slow_start_message(std::int64_t waited) const {
    return fmt::format("after {} s, {} has not started {}{}", waited, launch_.mpi_launcher_name,
                       status_table_.describe_unconnected(), advice());
  }

  /// The likely reason why supervisors have not started, to end a message with.
  [[nodiscard]] std::string advice() const {
    if (launch_.mpi_launcher_name == "srun" || launch_.mpi_launcher_name == "jsrun") {
      return mpi_launcher_.exit()
                 ? ""
                 : ". Another job step may be holding the CPUs or GPUs that they need";
    }
    if (launch_.mpi_launcher_name != "mpirun") return {};
    if (launch_.shares.size() == 1 && launch_.shares[0].host == "localhost") return {};
    return ". Each host needs ssh without a password, and MPI and Roundel at the same paths";
  }

  /// Starts the ranks, and runs the event loop until every supervisor has disconnected.
  void supervise() {
    std::tie(launch_.start.columns, launch_.start.rows) = console_.terminal_size();
    rendezvous_.start_ranks(launch_.start, launch_.shares);
    job_end_.has_started = true;
    if (launch_.options.variables.contains("ROUNDEL_REPORT"))
      report_due_ = now() + kReportWarningDelay;
    const Receive receive = [this](int rank, const Message& message) { on_message(rank, message); };
    while (finished_ < size_ && now() < abandon_at_) {
      Poll poll;
      rendezvous_.watch(poll, receive);
      const Time update_at = launch_.hook != nullptr ? launch_.hook->watch(poll) : kNever;
      wait(poll,
           std::min({terminate_at_, kill_at_, abandon_at_, warn_at_, report_due_, update_at}));
      if (now() >= report_due_) warn_of_empty_report();
      if (launch_.hook != nullptr) run_hook(*launch_.hook);
      if (!is_ending_) check_for_failure();
      if (now() >= kill_at_) kill_ranks();
    }
    if (finished_ < size_) job_end_.hints.push_back(status_table_.describe_still_connected());
  }

  void on_message(int rank, const Message& message) {
    switch (message.kind) {
      case MessageKind::kOutput: console_.write(rank, STDOUT_FILENO, message.body); break;
      case MessageKind::kErrors:
        console_.write(rank, STDERR_FILENO, message.body);
        stderr_tail_.append(rank, message.body, now());
        break;
      case MessageKind::kMilestone:
        status_table_.note_milestone(rank, static_cast<Milestone>(message.body[0]),
                                     message.body.substr(1));
        break;
      case MessageKind::kNote: console_.note(status_table_.named(rank, message.body)); break;
      case MessageKind::kExit: {
        const RankExit report = RankExit::decode(message.body);
        status_table_.note_exit(rank, report);
        stderr_tail_.note_exit(rank, report.exit, now());
        break;
      }
      case MessageKind::kDisconnected:
        status_table_.note_disconnected(rank);
        ++finished_;
        break;
      default: break;
    }
    // Give up only on supervisors that have gone silent. Each message extends the deadline, so that
    // we neither drop the last output for a slow reader nor abandon a rank that is still saving.
    if (abandon_at_ != kNever) abandon_at_ = std::max(abandon_at_, now() + kWaitAfterSignal);
  }

  void run_hook(JobHook& hook) {
    for (const std::string& line : hook.update()) console_.note(line);
    if (is_ending_ || !hook.have_hosts_changed() || std::exchange(has_told_of_hosts_, true)) return;
    console_.note(
        "the hosts have changed; the job will restart on the new ones at its next commit()");
    rendezvous_.send_to_all(MessageKind::kNewHosts);
  }

  /// Begins to end the job if a rank or the MPI launcher has failed, or our output has been closed.
  void check_for_failure() {
    if (console_.has_lost_reader()) {
      job_end_.signal = SIGPIPE;
      mute_mpi_launcher();
      return wind_down(kTimeAfterFailure);
    }
    // Ranks that are restarting on new hosts are ended as after a failure, since a program may
    // catch the exception that should make it exit.
    const std::optional<Failure> failure = status_table_.first_failure();
    if (failure || status_table_.is_restarting()) {
      const bool is_ranks_own = !failure || failure->is_ranks_own;
      if (is_ranks_own) mute_mpi_launcher();
      terminate_at_ = std::min(terminate_at_, now() + kWaitForCause);
      if ((status_table_.is_restarting() || status_table_.is_cause_pending()) &&
          now() < terminate_at_ && !status_table_.have_all_exited()) {
        return;
      }
      job_end_.hints.push_back(status_table_.describe_missing_init());
      status_table_.note_terminating();
      const Time failed_at = terminate_at_ - kWaitForCause;
      const auto left = std::chrono::ceil<milliseconds>(failed_at + kTimeAfterFailure - now());
      return wind_down(is_ranks_own ? left : grace());
    }
    if (mpi_launcher_.exit().value_or(Exit()).status() != 0) {
      has_lost_mpi_launcher_ = true;
      status_table_.note_terminating();
      return wind_down(grace());
    }
    warn_of_missing_init();
  }

  /// Warns once if some ranks have waited long in init() for others that have not called it.
  void warn_of_missing_init() {
    if (!status_table_.has_rank_in_init()) {
      warn_at_ = kNever;
    } else if (warn_at_ == kNever && !has_warned_of_missing_init_) {
      warn_at_ = now() + kStartWarningDelay;
    } else if (now() >= warn_at_) {
      if (const std::string late = status_table_.describe_missing_init(); !late.empty())
        console_.note(late);
      warn_at_ = kNever;
      has_warned_of_missing_init_ = true;
    }
  }

  void warn_of_empty_report() {
    report_due_ = kNever;
    if (is_ending_ || status_table_.has_rank_called_init()) return;
    console_.note(fmt::format(
        "there is nothing to report after {} s. Timing begins when the program calls init(), or "
        "creates a torch.distributed process group that Roundel takes over (see --take-over)",
        kReportWarningDelay.count()));
  }

  void on_signal(int number) {
    switch (number) {
      case SIGCHLD:
        if (mpi_launcher_.resume_if_stopped()) {
          console_.note(fmt::format("a signal had stopped {}, so it has been continued",
                                    launch_.mpi_launcher_name));
        }
        return mpi_launcher_.check();
      case SIGPIPE: return;
      case SIGTSTP:
        signal_ranks(SIGSTOP);
        raise(SIGSTOP);
        return;
      case SIGUSR1:
      case SIGUSR2:
        has_had_warning_ = true;
        is_cancelled_ = is_cancelled_ || is_ending_;
        [[fallthrough]];
      case SIGCONT: return signal_ranks(number);
      default: break;
    }
    is_cancelled_ = true;
    console_.stop_waiting_for_readers();
    if (!is_ending_) {
      job_end_.signal = number;
      interrupted_at_ = now();
      mute_mpi_launcher();
      end_ranks(number);
    } else if (number == SIGINT && now() > interrupted_at_ + milliseconds(200)) {
      // A second Ctrl-C. One that comes too soon is ignored: timeout(1) sends each signal twice.
      kill_ranks();
    }
  }

  [[nodiscard]] milliseconds grace() const { return seconds(launch_.options.grace_seconds); }

  void signal_ranks(int number) const {
    if (job_end_.has_started) rendezvous_.signal_ranks(number);
  }

  /// Tells the supervisors to end their ranks within `wait`. A rank that is busy, as with saving a
  /// checkpoint, gets the grace period instead.
  void wind_down(milliseconds wait) {
    is_ending_ = true;
    terminate_at_ = warn_at_ = kNever;
    wait = std::clamp(wait, milliseconds(0), grace());
    abandon_at_ = now() + wait + kWaitAfterSignal;
    rendezvous_.send_to_all(MessageKind::kWindDown, std::to_string(wait.count()));
  }

  /// Passes on a user's or a scheduler's signal, and schedules SIGKILL for after the grace period.
  void end_ranks(int signal) {
    is_ending_ = true;
    terminate_at_ = warn_at_ = kNever;
    kill_at_ = now() + grace();
    signal_ranks(signal);
    signal_ranks(SIGCONT);
  }

  void kill_ranks() {
    job_end_.was_killing_needed = true;
    signal_ranks(SIGKILL);
    kill_at_ = kNever;
    abandon_at_ = std::min(abandon_at_, now() + kWaitAfterSignal);
  }

  /// Hides the MPI launcher's output, which runs to pages for a failure that we can explain
  /// ourselves.
  void mute_mpi_launcher() {
    mpi_launcher_.drain();
    if (!launch_.options.verbose) mpi_launcher_.mute();
  }

  void fail_launch(std::string reason) {
    if (!std::exchange(is_ending_, true)) job_end_.problem = std::move(reason);
    if (!mpi_launcher_.exit()) mute_mpi_launcher();
  }

  /// Lets the supervisors go, and waits for the MPI launcher to exit. If it lingers, it gets
  /// SIGTERM and then SIGKILL.
  void wait_for_mpi_launcher() {
    rendezvous_.disconnect();
    Time deadline = job_end_.has_started ? now() + kWaitForLauncherExit : now();
    for (int signal = SIGTERM; !mpi_launcher_.exit();) {
      if (is_ending_) deadline = std::min(deadline, now() + kWaitAfterSignal);
      if (now() >= deadline) {
        mpi_launcher_.send(std::exchange(signal, SIGKILL));
        deadline = now() + kWaitAfterSignal;
        if (!is_ending_) {
          fail_launch(
              fmt::format("every rank has succeeded, but {} did not exit and had to be killed",
                          launch_.mpi_launcher_name));
        }
      }
      Poll poll;
      wait(poll, deadline);
    }
    mpi_launcher_.drain();
  }

  Launch launch_;
  int size_;
  Signals signals_{signals_to_handle()};
  std::optional<Listener> listener_;
  Console console_;
  RankStatusTable status_table_;
  Rendezvous rendezvous_;
  StderrTail stderr_tail_;
  MpiLauncherProcess mpi_launcher_;

  JobEnd job_end_;
  int finished_ = 0;  // supervisors that have disconnected
  bool is_ending_ = false;
  bool is_cancelled_ = false;
  bool has_had_warning_ = false;
  bool has_lost_mpi_launcher_ = false;  // before any rank had failed
  bool has_warned_of_missing_init_ = false;
  bool has_told_of_hosts_ = false;
  bool lacks_shared_folder_ = false;

  Time interrupted_at_{};
  Time warn_at_ = kNever;       // when to name the ranks that have not called init()
  Time report_due_ = kNever;    // by when a job with a report should have started Roundel
  Time terminate_at_ = kNever;  // when to stop waiting for the cause of a failure
  Time kill_at_ = kNever;       // when the grace period after a signal ends
  Time abandon_at_ = kNever;    // when to stop waiting for supervisors that do not answer
};

}  // namespace

std::vector<int> signals_to_end() {
  std::vector<int> numbers{SIGINT, SIGTERM, SIGQUIT};
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) numbers.push_back(SIGHUP);  // nohup ignores it
  return numbers;
}

Outcome run_job(Launch launch, Listener listener) {
  return Job(std::move(launch), std::move(listener)).run();
}

}  // namespace roundel::launcher
