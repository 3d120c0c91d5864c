#include "launcher/job/job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <utility>

#include "launcher/job/conclusion.hpp"
#include "launcher/job/driver_process.hpp"
#include "launcher/job/last_words.hpp"
#include "launcher/job/muster.hpp"

namespace roundel::launcher {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr seconds kStartPatience{30};
// Both count from a rank's failure: to SIGTERM for the others at the latest, and to SIGKILL.
constexpr milliseconds kWaitForCulprit{1500};
constexpr milliseconds kTimeAfterFailure{3500};
constexpr seconds kWaitAfterSignal{5};    // for a process that has no reason to linger
constexpr seconds kWaitForEpilogue{120};  // of the driver's, after a success

std::vector<int> signals_to_handle() {
  std::vector<int> numbers = signals_to_end();
  numbers.insert(numbers.end(), {SIGCHLD, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGPIPE});
  return numbers;
}

class Job {
 public:
  Job(Launch launch, Lobby lobby)
      : launch_(std::move(launch)),
        size_(count_ranks(launch_.shares)),
        lobby_(std::move(lobby)),
        console_(launch_.options, size_),
        roster_(launch_.shares),
        muster_(size_),
        last_words_(size_),
        driver_(launch_.driver_arguments, launch_.driver_environment,
                !launch_.start.command.empty(), console_) {
    ending_.driver = launch_.driver_name;
  }

  Outcome run() && {
    gather();
    if (!is_ending_) supervise();
    see_driver_out();
    console_.finish();
    ending_.failure = roster_.first_failure();
    ending_.driver_status = driver_.exit().value_or(Exit()).status();
    ending_.is_restarting = roster_.is_restarting();
    if (ending_.signal == 0) ending_.clues.push_back(roster_.quitters());
    if (ending_.signal == 0 && ending_.failure && ending_.failure->error.empty() && size_ > 1) {
      ending_.clues.push_back(last_words_.of(ending_.failure->rank));
    }
    const Conclusion conclusion = conclude(ending_);
    for (const std::string& line : conclusion.lines) console_.note(line);
    return {.status = conclusion.status,
            .failure = ending_.failure,
            .hellos = std::move(muster_.hellos),
            .stopped_by = ending_.signal,
            .shares = launch_.shares,
            .has_started = ending_.has_started,
            .has_had_signal = has_had_warning_ || is_cancelled_ || roster_.is_preempted(),
            .is_cancelled = is_cancelled_ || ending_.signal != 0,
            .is_for_new_hosts = ending_.is_restarting,
            .lacks_shared_folder = lacks_shared_folder_,
            .lost_ranks = roster_.lost_ranks()};
  }

 private:
  void wait(Poll& poll, Time deadline) {
    poll.on(signals_.descriptor(), [this] {
      while (const std::optional<int> number = signals_.take()) on_signal(*number);
    });
    driver_.watch(poll);
    poll.wait_until(std::min(deadline, console_.flush()));
  }

  /// No rank starts unless all can.
  void gather() {
    const Lobby::Admit admit = [this](Connection connection, const Hello& hello) {
      lacks_shared_folder_ = lacks_shared_folder_ || hello.lacks_shared_folder;
      std::string objection = muster_.admit(std::move(connection), hello);
      objection.empty() ? roster_.arrive(hello.rank, hello.host) : give_up(std::move(objection));
    };
    const Time begun = now();
    const Time limit = launch_.start_timeout > 0 ? begun + seconds(launch_.start_timeout) : kNever;
    seconds patience = kStartPatience;
    while (!muster_.is_complete() && !is_ending_) {
      Poll poll;
      lobby_->watch(poll, admit);
      wait(poll, std::min(limit, begun + patience));
      if (muster_.is_complete() || is_ending_) break;
      if (const std::optional<Exit>& exit = driver_.exit()) {
        give_up(fmt::format("{} ended with status {} before it had started {}{}",
                            launch_.driver_name, exit->status(), roster_.absentees(), advice()));
      } else if (now() >= limit) {
        give_up(waiting_for_driver(launch_.start_timeout) + ". That is the start timeout");
      } else if (now() >= begun + patience) {
        console_.note(waiting_for_driver(patience.count()));
        patience *= 2;
      }
    }
    lobby_.reset();
  }

  [[nodiscard]] std::string waiting_for_driver(std::int64_t waited) const {
    return fmt::format("after {} s, {} has not started {}{}", waited, launch_.driver_name,
                       roster_.absentees(), advice());
  }

  [[nodiscard]] std::string advice() const {
    if (launch_.driver_name != "mpirun") {
      return driver_.exit() ? "" : ". Another step of this job may hold what they need";
    }
    if (launch_.shares.size() == 1 && launch_.shares[0].host == "localhost") return {};
    return ". Each host needs ssh without a password, and MPI and Roundel at the same paths";
  }

  void supervise() {
    std::tie(launch_.start.columns, launch_.start.rows) = console_.room();
    muster_.start_ranks(launch_.start, launch_.shares);
    ending_.has_started = true;
    while (finished_ < size_ && now() < abandon_at_) {
      Poll poll;
      for (int rank = 0; rank < size_; ++rank) {
        if (muster_.connections[rank].has_ended()) continue;
        poll.on(muster_.connections[rank].socket().get(), [this, rank] { hear(rank); });
      }
      const Time look_at = launch_.lookout != nullptr ? launch_.lookout->watch(poll) : kNever;
      wait(poll, std::min({dismiss_at_, kill_at_, abandon_at_, warn_at_, look_at}));
      if (launch_.lookout != nullptr) look_at_hosts(*launch_.lookout);
      if (!is_ending_) look_for_trouble();
      if (now() >= kill_at_) kill_ranks();
    }
    if (finished_ < size_) ending_.clues.push_back(roster_.unheard());
  }

  void hear(int rank) {
    Connection& connection = muster_.connections[rank];
    connection.read();
    while (const std::optional<Message> message = connection.next()) {
      switch (message->kind) {
        case MessageKind::kOutput: console_.write(rank, STDOUT_FILENO, message->body); break;
        case MessageKind::kErrors:
          console_.write(rank, STDERR_FILENO, message->body);
          last_words_.hear(rank, message->body, now());
          break;
        case MessageKind::kMilestone:
          roster_.reach(rank, static_cast<Milestone>(message->body[0]), message->body.substr(1));
          break;
        case MessageKind::kExit: {
          const RankExit report = RankExit::decode(message->body);
          roster_.exit(rank, report);
          last_words_.end(rank, report.exit, now());
          break;
        }
        default: break;
      }
    }
    // Only silence counts, and not the time that a slow reader takes over the last output.
    if (abandon_at_ != kNever) abandon_at_ = now() + kWaitAfterSignal;
    if (!connection.has_ended()) return;
    roster_.lose(rank);
    ++finished_;
  }

  void look_at_hosts(Lookout& lookout) {
    for (const std::string& line : lookout.look()) console_.note(line);
    if (is_ending_ || !lookout.has_news() || std::exchange(has_told_of_hosts_, true)) return;
    console_.note("the hosts have changed; the job moves at its next commit()");
    muster_.tell_all(MessageKind::kNewHosts);
  }

  void look_for_trouble() {
    if (console_.has_lost_reader()) {
      ending_.signal = SIGPIPE;
      mute_driver();
      return end_ranks(SIGTERM, kTimeAfterFailure);
    }
    // Ranks that are to move are ended like any others, since a program may catch its exit.
    const std::optional<Failure> failure = roster_.first_failure();
    if (failure || roster_.is_restarting()) {
      const bool is_ranks_own = !failure || failure->is_ranks_own;
      if (is_ranks_own) mute_driver();
      dismiss_at_ = std::min(dismiss_at_, now() + kWaitForCulprit);
      if ((roster_.is_restarting() || roster_.is_blame_open()) && now() < dismiss_at_ &&
          !roster_.have_all_exited()) {
        return;
      }
      ending_.clues.push_back(roster_.latecomers());
      roster_.dismiss();
      const Time failed_at = dismiss_at_ - kWaitForCulprit;
      const auto left = std::chrono::ceil<milliseconds>(failed_at + kTimeAfterFailure - now());
      return end_ranks(SIGTERM, is_ranks_own ? left : grace());
    }
    if (driver_.exit().value_or(Exit()).status() != 0) {
      roster_.dismiss();
      return end_ranks(SIGTERM, grace());
    }
    warn_of_latecomers();
  }

  void warn_of_latecomers() {
    if (!roster_.has_rank_in_init()) {
      warn_at_ = kNever;
    } else if (warn_at_ == kNever && !has_warned_of_latecomers_) {
      warn_at_ = now() + kStartPatience;
    } else if (now() >= warn_at_) {
      if (const std::string late = roster_.latecomers(); !late.empty()) console_.note(late);
      warn_at_ = kNever;
      has_warned_of_latecomers_ = true;
    }
  }

  void on_signal(int number) {
    switch (number) {
      case SIGCHLD: return driver_.check();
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
      ending_.signal = number;
      interrupted_at_ = now();
      mute_driver();
      end_ranks(number, grace());
    } else if (number == SIGINT && now() > interrupted_at_ + milliseconds(200)) {
      kill_ranks();  // but `timeout` sends each signal twice in a row
    }
  }

  [[nodiscard]] milliseconds grace() const { return seconds(launch_.options.grace_seconds); }

  void signal_ranks(int number) const {
    if (ending_.has_started) muster_.signal_ranks(number);
  }

  void end_ranks(int signal, milliseconds wait) {
    is_ending_ = true;
    dismiss_at_ = warn_at_ = kNever;
    kill_at_ = now() + std::min(wait, grace());
    signal_ranks(signal);
    signal_ranks(SIGCONT);
  }

  void kill_ranks() {
    ending_.was_killing_needed = true;
    signal_ranks(SIGKILL);
    kill_at_ = kNever;
    abandon_at_ = std::min(abandon_at_, now() + kWaitAfterSignal);
  }

  /// Its account of a failure that we can explain ourselves is pages long.
  void mute_driver() {
    driver_.drain();
    if (!launch_.options.verbose) driver_.mute();
  }

  void give_up(std::string reason) {
    if (!std::exchange(is_ending_, true)) ending_.problem = std::move(reason);
    if (!driver_.exit()) mute_driver();
  }

  void see_driver_out() {
    muster_.connections.clear();
    Time deadline = ending_.has_started ? now() + kWaitForEpilogue : now();
    for (int signal = SIGTERM; !driver_.exit();) {
      if (is_ending_) deadline = std::min(deadline, now() + kWaitAfterSignal);
      if (now() >= deadline) {
        driver_.send(std::exchange(signal, SIGKILL));
        deadline = now() + kWaitAfterSignal;
        if (!is_ending_) {
          give_up(fmt::format("every rank has succeeded, but {} did not end", launch_.driver_name));
        }
      }
      Poll poll;
      wait(poll, deadline);
    }
    driver_.drain();
  }

  Launch launch_;
  int size_;
  Signals signals_{signals_to_handle()};
  std::optional<Lobby> lobby_;
  Console console_;
  Roster roster_;
  Muster muster_;
  LastWords last_words_;
  DriverProcess driver_;

  Ending ending_;
  int finished_ = 0;
  bool is_ending_ = false;
  bool is_cancelled_ = false;
  bool has_had_warning_ = false;
  bool has_warned_of_latecomers_ = false;
  bool has_told_of_hosts_ = false;
  bool lacks_shared_folder_ = false;

  Time interrupted_at_{};
  Time warn_at_ = kNever;
  Time dismiss_at_ = kNever;
  Time kill_at_ = kNever;
  Time abandon_at_ = kNever;
};

}  // namespace

std::vector<int> signals_to_end() {
  std::vector<int> numbers{SIGINT, SIGTERM, SIGQUIT};
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) numbers.push_back(SIGHUP);  // as it is under nohup
  return numbers;
}

Outcome run_job(Launch launch, Lobby lobby) {
  return Job(std::move(launch), std::move(lobby)).run();
}

}  // namespace roundel::launcher
