#include "launcher/experiments/sweep.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <csignal>
#include <deque>

#include "common/report_files.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/logs.hpp"
#include "launcher/experiments/metrics.hpp"
#include "launcher/experiments/results.hpp"
#include "launcher/experiments/sweep_state.hpp"
#include "launcher/experiments/worker.hpp"
#include "launcher/input/text_file.hpp"
#include "launcher/job/console.hpp"
#include "launcher/job/job.hpp"
#include "launcher/plan/job_environment.hpp"
#include "launcher/recovery/elastic_hosts.hpp"
#include "launcher/run.hpp"
#include "launcher/runner.hpp"

namespace roundel::launcher {
namespace {

using Seconds = std::chrono::duration<double>;

/// The queue listens on the port after --control-port, which the job's own listener has.
Options with_next_port(Options options) {
  if (options.control_port != 0) ++options.control_port;
  return options;
}

/// Adds the trial's number to the names of the report and timeline, which all trials would
/// otherwise share.
void number_trace_files(Environment& variables, int trial) {
  for (const char* name :
       {"ROUNDEL_REPORT", "HOROVOD_REPORT", "ROUNDEL_TIMELINE", "HOROVOD_TIMELINE"}) {
    const std::string_view value = trimmed(value_of(variables, name));
    if (value.empty() || value == "DYNAMIC") continue;
    std::filesystem::path file(value);
    variables[name] = file.replace_filename(
        fmt::format("{}-{}{}", file.stem().native(), trial, file.extension().native()));
  }
}

std::string roughly(double seconds) {
  if (seconds < 90) return fmt::format("{:.0f} s", seconds);
  return seconds < 5400 ? fmt::format("{:.0f} min", seconds / 60)
                        : fmt::format("{:.1f} h", seconds / 3600);
}

/// Hands a sweep's trials to its workers, and stores their logs and results. It borrows its
/// arguments. Any call may throw LaunchError.
class TrialQueue final : public JobHook {
 public:
  /// Queues the trials that have no result, and fills in the result of each as it ends.
  TrialQueue(const Options& options, bool is_local, SweepState& state,
             std::vector<TrialRecord>& entries);

  [[nodiscard]] const ConnectInfo& connect_info() const { return listener_.connect_info(); }

  Time watch(Poll& poll) override;
  Words update() override;
  [[nodiscard]] bool have_hosts_changed() const override { return false; }

 private:
  /// The queue's connection to one worker, and the trial that the worker is running.
  struct WorkerHandle {
    Connection connection;
    std::string host;
    TrialRecord* entry = nullptr;  // null while the worker is idle
    Descriptor log{};
    Time begun{};
    bool has_lost_output = false;
  };

  void start(WorkerHandle& worker);
  void read_from(WorkerHandle& worker);
  void end(WorkerHandle& worker, const RankExit& report);
  [[nodiscard]] std::string progress() const;

  const Experiments* sweep_;
  SweepState* state_;
  Environment environment_;
  Listener listener_;
  Listener::Admit admit_;
  std::list<WorkerHandle> workers_;
  std::deque<TrialRecord*> waiting_;
  std::size_t total_;
  std::size_t ended_here_ = 0;
  std::size_t running_ = 0;
  double seconds_of_ended_ = 0;
  Time next_start_{};
  Words lines_;
};

/// The command that a worker runs for a trial.
Words command_of(const TrialRecord& entry, int ranks) {
  Words command = entry.trial.command;
  fill_in(command, "trial", std::to_string(entry.number));
  if (ranks > 1)
    command.insert(command.begin(), {own_path(), "run", "-np", std::to_string(ranks), "--"});
  return command;
}

TrialQueue::TrialQueue(const Options& options, bool is_local, SweepState& state,
                       std::vector<TrialRecord>& entries)
    : sweep_(&options.experiments),
      state_(&state),
      environment_(job_environment(current_environment(), options)),
      listener_(with_next_port(options), is_local),
      admit_([this](Connection connection, const Hello& hello) {
        workers_.push_back({std::move(connection), hello.host});
      }),
      total_(entries.size()) {
  for (TrialRecord& entry : entries) {
    if (!entry.end) waiting_.push_back(&entry);
  }
}

Time TrialQueue::watch(Poll& poll) {
  listener_.watch(poll, admit_);
  for (WorkerHandle& worker : workers_)
    poll.on(worker.connection.socket().get(), [this, &worker] { read_from(worker); });
  return waiting_.empty() || running_ == workers_.size() ? kNever : next_start_;
}

Words TrialQueue::update() {
  for (WorkerHandle& worker : workers_) {
    if (worker.connection.has_ended() && worker.entry != nullptr) end(worker, {{}, true});
    if (worker.entry != nullptr || worker.connection.has_ended()) continue;
    if (!waiting_.empty() && now() >= next_start_) start(worker);
  }
  // Closing a worker's connection makes it exit.
  workers_.remove_if([this](const WorkerHandle& worker) {
    return worker.entry == nullptr && (waiting_.empty() || worker.connection.has_ended());
  });
  return std::exchange(lines_, {});
}

void TrialQueue::start(WorkerHandle& worker) {
  TrialRecord& entry = *waiting_.front();
  const std::filesystem::path log = state_->log_of(entry);
  std::error_code is_first_try;
  rename(log, std::filesystem::path(log).replace_extension(".previous.log"), is_first_try);
  worker.log = Descriptor(open(log.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!worker.log.is_open()) {
    throw LaunchError(fmt::format("cannot write {}: {}", log.native(), error_text(errno)));
  }
  Start start;
  start.command = command_of(entry, sweep_->ranks_per_trial);
  start.variables = environment_;
  start.variables["ROUNDEL_TRIAL"] = std::to_string(entry.number);
  number_trace_files(start.variables, entry.number);
  worker.connection.send(MessageKind::kStart, start.encode());
  waiting_.pop_front();
  ++running_;
  worker.entry = &entry;
  worker.begun = now();
  worker.has_lost_output = false;
  next_start_ = worker.begun + std::chrono::ceil<Time::duration>(Seconds(sweep_->stagger_seconds));
}

void TrialQueue::read_from(WorkerHandle& worker) {
  worker.connection.read();
  while (const std::optional<Message> message = worker.connection.next()) {
    if (worker.entry == nullptr) continue;
    if (message->kind == MessageKind::kExit) {
      end(worker, RankExit::decode(message->body));
    } else if (!write_all(worker.log.get(), message->body) &&
               !std::exchange(worker.has_lost_output, true)) {
      lines_.push_back(fmt::format("cannot write {}: {}", state_->log_of(*worker.entry).native(),
                                   error_text(errno)));
    }
  }
}

void TrialQueue::end(WorkerHandle& worker, const RankExit& report) {
  TrialRecord& entry = *std::exchange(worker.entry, nullptr);
  worker.log = {};
  --running_;
  // An interrupted trial gets no result, even if it saved and exited with 0. No more trials start,
  // since the other workers have had the signal too, or soon will.
  if (report.was_interrupted) return waiting_.clear();

  const std::string path = state_->log_of(entry);
  const std::string log = read_end_of(path);
  const int status = report.exit.status();
  const double seconds = Seconds(now() - worker.begun).count();
  const bool has_metrics = status == 0 || !sweep_->metrics.empty();
  const TrialEnd& end = entry.end.emplace(TrialEnd{
      status, seconds, worker.host, has_metrics ? find_metrics(log, sweep_->metrics) : Pairs()});
  state_->record(entry);
  ++ended_here_;
  seconds_of_ended_ += seconds;

  std::string outcome = end.metrics.empty() ? "has finished" : "gave " + as_text(end.metrics);
  if (status != 0) {
    outcome =
        fmt::format("{}: {}; see {}",
                    report.exit.signal == 0 ? fmt::format("failed with status {}", status)
                                            : "was ended by " + signal_name(report.exit.signal),
                    cited(error_line_in(log)), path);
  }
  lines_.push_back(fmt::format("[{}] trial {} ({}) {}", progress(), entry.number,
                               as_text(entry.trial.parameters), outcome));
}

std::string TrialQueue::progress() const {
  const std::size_t left = waiting_.size() + running_;
  const std::string count = fmt::format("{}/{}", total_ - left, total_);
  const double each =
      std::max(seconds_of_ended_ / static_cast<double>(ended_here_ * workers_.size()),
               sweep_->stagger_seconds);
  const double seconds = each * static_cast<double>(left);
  return seconds < 1 ? count : fmt::format("{}, {} left", count, roughly(seconds));
}

std::vector<Trial> trials_of(const Options& options) {
  const Experiments& sweep = options.experiments;
  if (!sweep.trial_file && sweep.grid.empty()) {
    throw BadInput("there are no trials: give --vary lr=0.1,0.01, or --file with a line for each");
  }
  std::vector<Words> lines(1);
  if (const auto& file = sweep.trial_file)
    lines = parse_trial_file(read_text_file(*file, "trial file"), *file);
  return list_trials(options.command, lines, sweep.grid);
}

/// Names the folder by a hash of the command, so that the same command resumes. The hash is FNV-1a,
/// and must never change.
std::string default_folder(const Words& command) {
  std::uint32_t hash = 2166136261;
  for (const unsigned char byte : join_shell_words(command)) hash = (hash ^ byte) * 16777619;
  return fmt::format("sweep-{:08x}", hash);
}

/// Whether a resumed sweep repeats a trial. A scheduler may signal a trial before its worker, so
/// one that died of SIGTERM or a warning signal counts as interrupted, and not as failed.
bool runs_again(const TrialEnd& end, const Experiments& sweep) {
  return end.status != 0 &&
         (sweep.retries_failed || end.status == 128 + SIGTERM || is_warning(end.status - 128));
}

/// Lays out the job with one rank for each worker. Workers go to the hosts in turn, until the hosts
/// are full or there is one for each trial.
HostShares lay_out_workers(Options options, std::size_t trials) {
  const std::optional<int> usual = std::exchange(options.slots_per_host, 1);
  Hosts named = options.hosts;
  for (Host& host : options.hosts) host.slots.reset();
  Runner runner(options);
  HostShares shares = runner.layout().shares;
  const bool knows_all = usual || (!named.empty() && std::ranges::all_of(named, [](auto& host) {
                           return host.slots.has_value();
                         }));
  if (knows_all && options.experiments.trials_per_gpu) {
    throw BadInput("--per-gpu and the hosts' slots both say how many trials run at once; give one");
  }
  const std::vector<Hardware> surveyed =
      knows_all ? std::vector<Hardware>(shares.size()) : runner.survey(shares);
  const bool has_gpus =
      std::ranges::any_of(surveyed, [](const Hardware& hardware) { return hardware.gpus > 0; });
  std::vector<int> room;
  const ThisHost this_host(current_environment());
  for (std::size_t at = 0; at < shares.size(); ++at) {
    const auto host = std::ranges::find_if(named, [&](const Host& one) {
      return one.name == shares[at].host ||
             (this_host.is(one.name) && this_host.is(shares[at].host));
    });
    const std::optional<int> given = host != named.end() && host->slots ? host->slots : usual;
    room.push_back(given ? *given
                   : has_gpus && surveyed[at].gpus == 0
                       ? 0
                       : count_workers(options, shares[at], surveyed[at]));
    shares[at].ranks = 0;
  }
  for (int pass = 0; trials > 0 && pass < std::ranges::max(room); ++pass) {
    for (std::size_t at = 0; at < shares.size() && trials > 0; ++at) {
      if (pass >= room[at]) continue;
      ++shares[at].ranks;
      --trials;
    }
  }
  std::erase_if(shares, [](const HostShare& share) { return share.ranks == 0; });
  return shares;
}

Outcome run_trials(const Options& options, SweepState& state, std::vector<TrialRecord>& entries) {
  const auto left = static_cast<std::size_t>(
      std::ranges::count_if(entries, [](const TrialRecord& entry) { return !entry.end; }));
  const std::string folder = state.folder();
  if (left < entries.size()) {
    say(fmt::format("{} of {} had ended in {}; to start afresh, remove it or use --dir",
                    entries.size() - left, counted(entries.size(), "trial"), folder));
  }
  if (left == 0) return {};
  const HostShares shares = lay_out_workers(options, left);
  say(fmt::format("{} to run, {} at a time on {}, with logs in {}/logs", counted(left, "trial"),
                  count_ranks(shares), counted(shares.size(), "host"), folder));
  const int ranks = options.experiments.ranks_per_trial;
  if (options.dry_run) {
    for (const TrialRecord& entry : entries) {
      if (!entry.end) write_all(STDOUT_FILENO, join_shell_words(command_of(entry, ranks)) + '\n');
    }
    return {};
  }
  Options job = with_hosts(options, shares);
  TrialQueue queue(options, Runner(job).stays_on_this_host(), state, entries);
  job.command = {own_path(), kWorkerCommand};
  job.variables[kQueueVariable] = queue.connect_info().text();
  job.variables[kTrialRanksVariable] = std::to_string(ranks);
  return Runner(job).run(&queue);
}

/// Prints the table and writes results.csv. Returns whether every trial has finished.
bool show_results(const SweepState& state, const std::vector<TrialRecord>& entries,
                  const Words& metrics) {
  const Table table = tabulate(entries);
  const std::filesystem::path csv = state.folder() / "results.csv";
  const std::string problem = replace_file(csv, as_csv(table)) ? "" : error_text(errno);
  write_all(STDOUT_FILENO, as_text(table));
  if (!problem.empty())
    throw LaunchError(fmt::format("cannot write {}: {}", csv.native(), problem));

  std::size_t failed = 0;
  std::size_t unfinished = 0;
  std::size_t silent = 0;
  for (const auto& [trial, number, end] : entries) {
    unfinished += end ? 0 : 1;
    failed += end && end->status != 0 ? 1 : 0;
    silent +=
        end && end->status == 0 && end->metrics.size() < std::max<std::size_t>(metrics.size(), 1)
            ? 1
            : 0;
  }
  if (silent > 0) {
    say(fmt::format("{} printed no {}. End with a line such as {}=0.25", counted(silent, "trial"),
                    metrics.size() > 1 ? "value for some metric" : "metric",
                    metrics.empty() ? "loss" : metrics[0]));
  }
  if (const std::size_t earlier = state.count_ended_but_unlisted(); earlier > 0) {
    say(fmt::format(
        "the table leaves out {} of this folder. List one again to have it back, with no "
        "new run",
        counted(earlier, "earlier trial")));
  }
  if (failed > 0)
    say(fmt::format("{} failed; --retry-failed tries again", counted(failed, "trial")));
  if (unfinished > 0)
    say(fmt::format("{} to go; the same command resumes", counted(unfinished, "trial")));
  say(fmt::format("{} of {} finished, and the table is in {}", entries.size() - failed - unfinished,
                  counted(entries.size(), "trial"), csv.native()));
  return failed + unfinished == 0;
}

}  // namespace

int count_workers(const Options& options, const HostShare& host, const Hardware& hardware) {
  const Experiments& sweep = options.experiments;
  const int gpus = options.gpus.empty() ? hardware.gpus : static_cast<int>(options.gpus.size());
  if (gpus > 0) {
    return std::min(std::max(gpus / sweep.ranks_per_trial, 1) * sweep.trials_per_gpu.value_or(1),
                    kMostRanksOnHost);
  }
  if (sweep.trials_per_gpu) {
    throw BadInput(
        fmt::format("there is --per-gpu, but {} shows no GPU; --slots-per-host sets how many "
                    "trials run at once",
                    host.host));
  }
  const int cores =
      host.allotted_cpus > 0 ? std::min(hardware.cores, host.allotted_cpus) : hardware.cores;
  return std::max(cores / sweep.ranks_per_trial, 1);
}

int sweep(const Options& options) {
  const Experiments& sweep = options.experiments;
  std::vector<Trial> trials = trials_of(options);
  SweepState state(sweep.folder.empty() ? default_folder(options.command) : sweep.folder,
                   options.dry_run);
  std::vector<TrialRecord> entries =
      state.register_trials(std::move(trials), sweep.ranks_per_trial);
  for (TrialRecord& entry : entries) {
    if (entry.end && runs_again(*entry.end, sweep)) entry.end.reset();
    if (!entry.end || sweep.metrics.empty() || !exists(state.log_of(entry))) continue;
    entry.end->metrics = find_metrics(read_end_of(state.log_of(entry)), sweep.metrics);
  }
  const Outcome outcome = run_trials(options, state, entries);
  if (options.dry_run) return 0;
  const bool is_complete = show_results(state, entries, sweep.metrics);
  if (is_complete) return 0;
  return exit_status_after(outcome.stopped_by,
                           outcome.stopped_by == 0 ? 1 : 128 + outcome.stopped_by);
}

}  // namespace roundel::launcher
