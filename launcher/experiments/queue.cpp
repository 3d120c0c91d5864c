#include "launcher/experiments/queue.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/logs.hpp"
#include "launcher/experiments/metrics.hpp"
#include "launcher/experiments/results.hpp"
#include "launcher/plan/job_environment.hpp"

namespace roundel::launcher {
namespace {

using Seconds = std::chrono::duration<double>;

/// The job has the port that the user names.
Options with_next_port(Options options) {
  if (options.control_port != 0) ++options.control_port;
  return options;
}

/// Or else all trials would write to one report and one timeline.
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

}  // namespace

Words command_of(const Entry& entry, int ranks) {
  Words command = entry.trial.command;
  fill_in(command, "trial", std::to_string(entry.number));
  if (ranks > 1)
    command.insert(command.begin(), {own_path(), "run", "-np", std::to_string(ranks), "--"});
  return command;
}

Queue::Queue(const Options& options, bool is_local, Journal& journal, std::vector<Entry>& entries)
    : sweep_(&options.experiments),
      journal_(&journal),
      environment_(job_environment(current_environment(), options)),
      lobby_(with_next_port(options), is_local),
      admit_([this](Connection slot, const Hello& hello) {
        berths_.push_back({std::move(slot), hello.host});
      }),
      total_(entries.size()) {
  for (Entry& entry : entries) {
    if (!entry.end) waiting_.push_back(&entry);
  }
}

Time Queue::watch(Poll& poll) {
  lobby_.watch(poll, admit_);
  for (Berth& berth : berths_) poll.on(berth.slot.socket().get(), [this, &berth] { hear(berth); });
  return waiting_.empty() || running_ == berths_.size() ? kNever : next_start_;
}

Words Queue::look() {
  for (Berth& berth : berths_) {
    if (berth.slot.has_ended() && berth.entry != nullptr) end(berth, {{}, true});
    if (berth.entry != nullptr || berth.slot.has_ended()) continue;
    if (!waiting_.empty() && now() >= next_start_) start(berth);
  }
  // A slot leaves when its connection is closed.
  berths_.remove_if([this](const Berth& berth) {
    return berth.entry == nullptr && (waiting_.empty() || berth.slot.has_ended());
  });
  return std::exchange(lines_, {});
}

void Queue::start(Berth& berth) {
  Entry& entry = *waiting_.front();
  const std::filesystem::path log = journal_->log_of(entry);
  std::error_code is_first_try;
  rename(log, std::filesystem::path(log).replace_extension(".previous.log"), is_first_try);
  berth.log = Descriptor(open(log.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!berth.log.is_open()) {
    throw LaunchError(fmt::format("cannot write {}: {}", log.native(), error_text(errno)));
  }
  Start start;
  start.command = command_of(entry, sweep_->ranks_per_trial);
  start.variables = environment_;
  start.variables["ROUNDEL_TRIAL"] = std::to_string(entry.number);
  number_trace_files(start.variables, entry.number);
  berth.slot.send(MessageKind::kStart, start.encode());
  waiting_.pop_front();
  ++running_;
  berth.entry = &entry;
  berth.begun = now();
  berth.has_lost_output = false;
  next_start_ = berth.begun + std::chrono::ceil<Time::duration>(Seconds(sweep_->stagger_seconds));
}

void Queue::hear(Berth& berth) {
  berth.slot.read();
  while (const std::optional<Message> message = berth.slot.next()) {
    if (berth.entry == nullptr) continue;
    if (message->kind == MessageKind::kExit) {
      end(berth, RankExit::decode(message->body));
    } else if (!write_all(berth.log.get(), message->body) &&
               !std::exchange(berth.has_lost_output, true)) {
      lines_.push_back(fmt::format("cannot write {}: {}", journal_->log_of(*berth.entry).native(),
                                   error_text(errno)));
    }
  }
}

void Queue::end(Berth& berth, const RankExit& report) {
  Entry& entry = *std::exchange(berth.entry, nullptr);
  berth.log = {};
  --running_;
  // It may have saved and exited with 0. The other slots have had the signal too, or soon will.
  if (report.was_interrupted) return waiting_.clear();

  const std::string path = journal_->log_of(entry);
  const std::string log = read_end_of(path);
  const int status = report.exit.status();
  const double seconds = Seconds(now() - berth.begun).count();
  const bool has_metrics = status == 0 || !sweep_->metrics.empty();
  const TrialEnd& end = entry.end.emplace(TrialEnd{
      status, seconds, berth.host, has_metrics ? find_metrics(log, sweep_->metrics) : Pairs()});
  journal_->record(entry);
  ++ended_here_;
  seconds_of_ended_ += seconds;

  std::string outcome = end.metrics.empty() ? "has finished" : "gave " + as_text(end.metrics);
  if (status != 0) {
    outcome =
        fmt::format("{}: {}; see {}",
                    report.exit.signal == 0 ? fmt::format("failed with status {}", status)
                                            : "was ended by " + signal_name(report.exit.signal),
                    cited(last_words_in(log)), path);
  }
  lines_.push_back(fmt::format("[{}] trial {} ({}) {}", progress(), entry.number,
                               as_text(entry.trial.parameters), outcome));
}

std::string Queue::progress() const {
  const std::size_t left = waiting_.size() + running_;
  const std::string count = fmt::format("{}/{}", total_ - left, total_);
  const double each =
      std::max(seconds_of_ended_ / static_cast<double>(ended_here_ * berths_.size()),
               sweep_->stagger_seconds);
  const double seconds = each * static_cast<double>(left);
  return seconds < 1 ? count : fmt::format("{}, {} left", count, roughly(seconds));
}

}  // namespace roundel::launcher
