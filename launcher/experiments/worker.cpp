#include "launcher/experiments/worker.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <csignal>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/job/listener.hpp"
#include "launcher/rank/milestone_socket.hpp"
#include "launcher/system/hardware.hpp"
#include "launcher/system/network.hpp"

namespace roundel::launcher {
namespace {

bool describes_allocation(std::string_view name, bool starts_mpi) {
  if (!name.starts_with("SLURM_") && !name.starts_with("LSB_") && !name.starts_with("PBS_"))
    return false;
  const auto has = [name](std::string_view part) {
    return name.find(part) != std::string_view::npos;
  };
  // A JOBID would tell the trial's mpirun that it is in an allocation, and mpirun would then look
  // for the variables that are removed here.
  return has("NODE") || has("HOST") || has("TASKS") || has("PROC") || has("STEP") ||
         has("LOCALID") || has("RANK") || (starts_mpi && has("JOBID"));
}

/// Runs each trial that the queue sends, relays its output and signals, and reports its exit.
class SweepWorker {
 public:
  int serve() && {
    become_subreaper();
    const auto connect_info = ConnectInfo::parse(value_of(environment_, kQueueVariable));
    if (!connect_info) throw BadInput("this subcommand is internal; use `roundel sweep`");
    queue_ = connect_to_launcher(*connect_info);
    queue_.send(
        MessageKind::kHello,
        Hello{.version = ROUNDEL_VERSION, .host = own_host_name(), .hardware = {}}.encode());
    while (!queue_.has_ended() && signal_ == 0) {
      const std::optional<Message> message = queue_.next();
      message ? run_trial(Start::decode(message->body)) : static_cast<void>(wait(kNever));
    }
    // Exiting with a failure would end the other workers' trials while they are saving.
    return 0;
  }

 private:
  void run_trial(const Start& start) {
    Pipe output = Pipe::open();
    Environment variables = trial_environment(start.variables, environment_, gpus_);
    variables[kSupervisorVariable] = milestones_.address();
    trial_ = spawn({start.command, std::move(variables), nothing_.get(), output.writer.get(),
                    output.writer.get(), SIGKILL});
    output = {std::exchange(output_, std::move(output.reader)), {}};
    while (!exit_ && !queue_.has_ended()) wait(kNever);
    // A signal kills a wrapper script at once, so wait for the program inside it to finish saving.
    while (signal_ != 0 && output_.is_open() && !queue_.has_ended()) wait(kNever);
    end_leftovers(std::chrono::seconds(start.grace_seconds));
    trial_ = 0;
    for (const Time limit = now() + std::chrono::seconds(1); now() < limit && wait(now());) {
      if (queue_.has_ended()) return;
    }
    const Exit exit = std::exchange(exit_, {}).value_or(Exit());
    queue_.send(MessageKind::kExit, RankExit{exit, signal_ != 0}.encode());
  }

  /// Waits up to `grace` for the processes that the trial left running, and then kills them. One
  /// may be an upload, or a `tee` that still holds the last metric.
  void end_leftovers(std::chrono::seconds grace) {
    const Time limit = now() + grace;
    while (has_children() && now() < limit && !queue_.has_ended()) wait(limit);
    if (!has_children()) return;
    Words killed;
    for (const ProcessInfo& process : kill_descendants()) killed.push_back(process.describe());
    queue_.send(
        MessageKind::kErrors,
        fmt::format(
            "left processes running, which were killed after the --grace-period of {} s: {}",
            grace.count(), fmt::join(killed, ", ")));
  }

  bool wait(Time deadline) {
    Poll poll;
    // A signal may have reached the trial alone, which then saves and exits with 0.
    poll.on(milestones_.descriptor(), [this] {
      while (const std::optional<std::string> milestone = milestones_.next()) {
        if (Milestone{milestone->front()} == Milestone::kPreempted)
          queue_.send(MessageKind::kMilestone, {});
      }
    });
    poll.on(output_.get(), [this] { queue_.send(MessageKind::kOutput, output_.read_some()); });
    poll.on(queue_.socket().get(), [this] { queue_.read(); });
    poll.on(signals_.descriptor(), [this] {
      while (const std::optional<int> number = signals_.take()) on_signal(*number);
    });
    return poll.wait_until(deadline);
  }

  void on_signal(int number) {
    if (number == SIGCHLD) {
      if (const std::optional<Exit> exit = reap(trial_)) exit_ = exit;
    } else if (number != SIGPIPE) {
      signal_ = number;
      // A warning signal goes to the trial's main process only, since it would kill data loaders.
      const bool warns = is_warning(number);
      if (trial_ != 0 && !(warns && exit_)) kill(warns ? trial_ : -trial_, number);
    }
  }

  Signals signals_{{SIGCHLD, SIGPIPE, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}};
  Environment environment_ = current_environment();
  Words gpus_ = find_gpus(environment_);
  Descriptor nothing_{open("/dev/null", O_RDONLY | O_CLOEXEC)};
  MilestoneSocket milestones_;
  Connection queue_;
  Descriptor output_;
  pid_t trial_ = 0;
  std::optional<Exit> exit_;
  int signal_ = 0;
};

}  // namespace

Environment trial_environment(Environment sweep, const Environment& worker, const Words& gpus) {
  const int ranks = number_in(worker, kTrialRanksVariable).value_or(1);
  std::erase_if(sweep, [&](const auto& one) { return describes_allocation(one.first, ranks > 1); });
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HOSTNAME"}) {
    sweep.erase(name);
    if (worker.contains(name)) sweep[name] = worker.at(name);
  }
  if (const auto gpu_sets = std::ssize(gpus) / ranks; gpu_sets > 0) {
    const auto first =
        gpus.begin() + number_in(worker, "LOCAL_RANK").value_or(0) % gpu_sets * ranks;
    sweep["CUDA_VISIBLE_DEVICES"] = fmt::format("{}", fmt::join(first, first + ranks, ","));
  }
  if (trimmed(value_of(sweep, "OMP_NUM_THREADS")).empty()) {
    const int threads = number_in(worker, "OMP_NUM_THREADS").value_or(1);
    sweep["OMP_NUM_THREADS"] = std::to_string(std::max(threads / ranks, 1));
  }
  // With one address for all, a trial's ranks could join another trial's store.
  if (sweep.contains("MASTER_ADDR")) sweep["MASTER_ADDR"] = kLoopback;
  if (sweep.contains("MASTER_PORT")) sweep["MASTER_PORT"] = std::to_string(free_port());
  sweep.try_emplace("PYTHONUNBUFFERED", "1");
  sweep["TERM"] = "dumb";
  return sweep;
}

int run_sweep_worker() { return SweepWorker().serve(); }

}  // namespace roundel::launcher
