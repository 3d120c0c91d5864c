#include "launcher/experiments/trial_queue.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/results.hpp"
#include "launcher/plan/job_environment.hpp"

namespace roundel::launcher {
namespace {

using Seconds = std::chrono::duration<double>;

/// The job's own listener takes --control-port, so the queue listens on the next port.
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

/// Whether to flush a trial's log and result to disk when it ends. That takes milliseconds, which
/// would slow a sweep of very short trials.
bool is_worth_a_sync(Time::duration run_time) { return run_time > std::chrono::seconds(1); }

std::string trial_title(const TrialRecord& entry) {
  return fmt::format("trial {} ({})", entry.number, as_text(entry.trial.parameters));
}

}  // namespace

// The hash is FNV-1a. It must never change, or the same command would not resume.
std::string sweep_name(const Words& command) {
  std::uint32_t hash = 2166136261;
  for (const unsigned char byte : join_shell_words(command)) hash = (hash ^ byte) * 16777619;
  return fmt::format("sweep-{:08x}", hash);
}

Words command_of(const TrialRecord& entry, Options::LauncherChoice choice) {
  Words command = entry.trial.command;
  fill_in(command, "trial", std::to_string(entry.number));
  if (entry.ranks == 1) return command;
  Words run{own_path(), "run", "-np", std::to_string(entry.ranks)};
  if (choice == Options::LauncherChoice::kMpirun) run.emplace_back("--mpi");
  if (choice == Options::LauncherChoice::kNoMpi) run.emplace_back("--no-mpi");
  run.emplace_back("--");
  command.insert(command.begin(), run.begin(), run.end());
  return command;
}

TrialQueue::TrialQueue(const Options& options, bool is_local, std::size_t workers,
                       SweepState& state, std::vector<TrialRecord>& entries)
    : options_(&options),
      state_(&state),
      environment_(job_environment(current_environment(), options)),
      most_workers_(workers),
      listener_(with_next_port(options), is_local, workers, Listener::room_for(workers)),
      admit_([this](Connection connection, const Hello& hello) {
        workers_.push_back({std::move(connection), hello.host});
      }),
      total_(entries.size()) {
  for (TrialRecord& entry : entries) {
    if (!entry.end) waiting_.push_back(&entry);
    ended_before_ += entry.end ? 1 : 0;
  }
}

Time TrialQueue::watch(Poll& poll) {
  const Time watch_at = listener_.watch(poll, admit_);
  for (WorkerHandle& worker : workers_)
    poll.on(worker.connection.socket().get(), [this, &worker] { read_from(worker); });
  return waiting_.empty() || running_ == workers_.size() ? watch_at
                                                         : std::min(watch_at, next_start_);
}

Words TrialQueue::update() {
  for (WorkerHandle& worker : workers_) {
    if (worker.connection.has_ended() && !worker.is_idle()) end(worker, {{}, true});
    if (worker.is_idle() && !worker.connection.has_ended() && now() >= next_start_)
      start_next(worker);
  }
  // Closing a worker's connection makes it exit.
  workers_.remove_if([this](const WorkerHandle& worker) {
    return worker.is_idle() && (waiting_.empty() || worker.connection.has_ended());
  });
  return std::exchange(lines_, {});
}

void TrialQueue::start_next(WorkerHandle& worker) {
  SourceReader reader;
  try {
    while (worker.is_idle() && !waiting_.empty()) {
      TrialRecord& entry = *waiting_.front();
      waiting_.pop_front();
      if (accepts_sources(entry, reader.read(entry.trial.command))) start(worker, entry);
    }
  } catch (const std::runtime_error& error) {
    stop_starting(error.what());
  }
}

/// Whether a trial may start with the `current` sources, which may have been edited since the sweep
/// began.
bool TrialQueue::accepts_sources(TrialRecord& entry, Sources current) {
  const std::string changed = changed_source(entry.sources, current);
  if (changed.empty()) return true;
  const bool keeps = options_->experiments.if_changed == Experiments::IfChanged::kKeep;
  if (edited_.insert(changed).second) {
    lines_.push_back(changed + " has changed while the sweep runs, so " +
                     (keeps ? "later trials use the new version"
                            : "no more trials start with it. To go on with the new version, repeat "
                              "the command with --if-changed keep"));
  }
  if (keeps) entry.sources = std::move(current);
  return keeps;
}

void TrialQueue::start(WorkerHandle& worker, TrialRecord& entry) {
  // The random part keeps checkpoints apart from those of other sweeps, and of earlier scripts.
  if (entry.subfolder.empty()) {
    entry.subfolder = fmt::format("{}/trial-{}-{}", sweep_name(options_->command), entry.number,
                                  random_token().substr(0, 8));
  }
  ++entry.attempts;
  state_->record({&entry, 1});
  const std::filesystem::path path = state_->log_of(entry);
  set_log_aside(path);
  Descriptor log = create_log(path);
  Start start;
  start.command = command_of(entry, options_->launcher_choice);
  start.grace_seconds = options_->grace_seconds;
  start.variables = environment_;
  start.variables["ROUNDEL_TRIAL"] = std::to_string(entry.number);
  start.variables["ROUNDEL_TRIAL_SUBFOLDER"] = entry.subfolder;
  number_trace_files(start.variables, entry.number);
  worker.connection.send(MessageKind::kStart, start.encode());
  ++running_;
  worker.attempt = {&entry, std::move(log), now()};
  next_start_ =
      now() + std::chrono::ceil<Time::duration>(Seconds(options_->experiments.stagger_seconds));
}

void TrialQueue::read_from(WorkerHandle& worker) {
  worker.connection.read();
  while (const std::optional<Message> message = worker.connection.next()) {
    if (worker.is_idle()) continue;
    Attempt& attempt = worker.attempt;
    switch (message->kind) {
      case MessageKind::kOutput:
        if (!write_all(attempt.log.get(), message->body)) note_lost_output(attempt);
        for (const std::string& path : attempt.notices.paths_in(message->body))
          note_outside_start(*attempt.entry, path);
        break;
      case MessageKind::kErrors:
        lines_.push_back(fmt::format("{} {}", trial_title(*attempt.entry), message->body));
        break;
      case MessageKind::kMilestone: attempt.why_unfinished = "was pre-empted"; break;
      case MessageKind::kExit: end(worker, RankExit::decode(message->body)); break;
      default: break;
    }
  }
}

/// Stores the path at once. If the sweep is killed, the next attempt resumes from the trial's own
/// checkpoint, and does not name this one again.
void TrialQueue::note_outside_start(TrialRecord& entry, const std::string& path) {
  if (std::ranges::count(entry.started_from, path) > 0) return;
  entry.started_from.push_back(path);
  lines_.push_back(
      fmt::format("{} starts from another run's {}", trial_title(entry), without_controls(path)));
  try {
    state_->record({&entry, 1});
  } catch (const LaunchError& error) {
    stop_starting(error.what());
  }
}

/// A log with a gap gives no result, since its last metric may be that of an early step.
void TrialQueue::note_lost_output(Attempt& attempt) {
  const std::string reason = error_text(errno);
  if (!attempt.why_unfinished.empty()) return;
  attempt.why_unfinished = "has lost some of its output";
  stop_starting(
      fmt::format("cannot write {}: {}", state_->log_of(*attempt.entry).native(), reason));
}

void TrialQueue::end(WorkerHandle& worker, const RankExit& report) {
  Attempt attempt = std::exchange(worker.attempt, {});
  --running_;
  // An interrupted trial gets no result, even if it saved and exited with 0. No more trials start,
  // since the other workers have had the signal too, or soon will.
  if (report.was_interrupted) return waiting_.clear();
  // A network file system may report a full disk only on a sync or a close.
  const int log = attempt.log.get();
  if ((is_worth_a_sync(now() - attempt.begun) ? fdatasync(log) : close(dup(log))) != 0)
    note_lost_output(attempt);
  try {
    if (attempt.why_unfinished.empty()) return record_result(attempt, worker.host, report.exit);
  } catch (const LaunchError& error) {
    stop_starting(error.what());
    attempt.entry->end.reset();
    attempt.why_unfinished = "could not be recorded";
  }
  lines_.push_back(fmt::format("{} {}, and runs again when the sweep is resumed",
                               trial_title(*attempt.entry), attempt.why_unfinished));
}

void TrialQueue::record_result(const Attempt& attempt, const std::string& host, Exit exit) {
  TrialRecord& entry = *attempt.entry;
  const Words& names = options_->experiments.metrics;
  const std::string path = state_->log_of(entry);
  const int status = exit.status();
  const double seconds = Seconds(now() - attempt.begun).count();
  const Pairs metrics = status == 0 || !names.empty() ? metrics_in_log(path, names) : Pairs();
  entry.end = {status, seconds, host, metrics};
  state_->record({&entry, 1});
  if (is_worth_a_sync(now() - attempt.begun)) state_->sync();
  ++ended_here_;
  seconds_of_ended_ += seconds;

  std::string outcome = metrics.empty() ? "has finished" : "gave " + as_text(metrics);
  if (status != 0) {
    outcome = fmt::format("{}: {}; see {}",
                          exit.signal == 0 ? fmt::format("failed with status {}", status)
                                           : "was ended by " + signal_name(exit.signal),
                          cited(error_line_in(read_end_of(path))), path);
  }
  lines_.push_back(fmt::format("[{}] {} {}", progress(), trial_title(entry), outcome));
}

void TrialQueue::stop_starting(std::string_view problem) {
  waiting_.clear();
  lines_.push_back(fmt::format(
      "{}. No more trials start; once that is fixed, repeat the command to resume", problem));
}

std::string TrialQueue::progress() const {
  const std::string count = fmt::format("{}/{}", ended_before_ + ended_here_, total_);
  const double each =
      std::max(seconds_of_ended_ / static_cast<double>(ended_here_ * workers_.size()),
               options_->experiments.stagger_seconds);
  const double seconds = each * static_cast<double>(waiting_.size() + running_);
  return seconds < 1 ? count : fmt::format("{}, {} left", count, roughly(seconds));
}

}  // namespace roundel::launcher
