#include "launcher/experiments/sweep.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <csignal>

#include "common/report_files.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/logs.hpp"
#include "launcher/experiments/results.hpp"
#include "launcher/experiments/resumption.hpp"
#include "launcher/experiments/trial_queue.hpp"
#include "launcher/experiments/worker.hpp"
#include "launcher/input/text_file.hpp"
#include "launcher/input/trial_file.hpp"
#include "launcher/job/console.hpp"
#include "launcher/run.hpp"
#include "launcher/runner.hpp"

namespace roundel::launcher {
namespace {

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

/// Whether a resumed sweep repeats a trial. A scheduler may signal a trial before its worker, so
/// one that died of SIGTERM or a warning signal counts as interrupted, and not as failed.
bool runs_again(const TrialEnd& end, const Experiments& sweep) {
  return end.status != 0 &&
         (sweep.retries_failed || end.status == 128 + SIGTERM || is_warning(end.status - 128));
}

/// Lists a few of the sources, so that the user can see which files the sweep watches.
std::string describe_sources(const std::vector<TrialRecord>& entries) {
  constexpr std::size_t kMostShown = 5;
  Sources all;
  for (const TrialRecord& entry : entries) all.insert(entry.sources.begin(), entry.sources.end());
  if (all.empty())
    return "no script was found in the command, so the sweep will not notice if you edit your code";
  Words shown;
  for (const auto& source : all) {
    if (shown.size() < kMostShown) shown.push_back(source.first);
  }
  if (all.size() > kMostShown) shown.push_back(fmt::format("{} more", all.size() - kMostShown));
  return fmt::format("watching for changes to {}", fmt::join(shown, ", "));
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
    throw BadInput(
        "--per-gpu and the hosts' slots both say how many trials run at once; give only one of "
        "them");
  }
  const std::vector<Hardware> surveyed =
      knows_all ? std::vector<Hardware>(shares.size()) : runner.survey(shares);
  const bool has_gpus =
      std::ranges::any_of(surveyed, [](const Hardware& hardware) { return hardware.gpus > 0; });
  std::vector<int> room;
  const ThisHost this_host(current_environment());
  std::map<std::string, std::optional<int>> slots_on;
  for (const Host& host : named) slots_on.emplace(this_host.key_for(host.name), host.slots);
  for (std::size_t at = 0; at < shares.size(); ++at) {
    const std::optional<int> slots = slots_on[this_host.key_for(shares[at].host)];
    const std::optional<int> given = slots ? slots : usual;
    const bool lacks_gpus = has_gpus && surveyed[at].gpus == 0;
    room.push_back(given        ? *given
                   : lacks_gpus ? 0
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
    say(
        fmt::format("{} of {} had ended in {} and will not be repeated. To start afresh, remove "
                    "that folder or name another with --dir",
                    entries.size() - left, counted(entries.size(), "trial"), folder));
  }
  if (left == 0) return {};
  if (const std::vector<int>& lines = state.damaged_lines(); !lines.empty()) {
    say(fmt::format("{} is damaged at line {}; any trial whose result was on that line runs again",
                    state.path().native(), ranges_text(lines)));
  }
  Options job = options;
  job.command = {own_path(), kWorkerCommand};
  const HostShares shares = lay_out_workers(job, left);
  say(fmt::format("{} to run, {} at a time on {}, with logs in {}/logs", counted(left, "trial"),
                  count_ranks(shares), counted(shares.size(), "host"), folder));
  say(describe_sources(entries));
  if (options.dry_run) {
    for (const TrialRecord& entry : entries) {
      if (!entry.end)
        write_all(STDOUT_FILENO,
                  join_shell_words(command_of(entry, options.launcher_choice)) + '\n');
    }
    return {};
  }
  job = with_hosts(job, shares);
  TrialQueue queue(options, Runner(job).stays_on_this_host(), count_ranks(shares), state, entries);
  job.variables[kQueueVariable] = queue.connect_info().text();
  job.variables[kTrialRanksVariable] = std::to_string(options.experiments.ranks_per_trial);
  return Runner(job).run(&queue);
}

/// Prints the table and writes results.csv. Returns whether every trial has finished.
bool show_results(const SweepState& state, const std::vector<TrialRecord>& entries,
                  std::size_t unlisted, const Words& metrics) {
  const Table table = tabulate(entries);
  const std::filesystem::path csv = state.folder() / "results.csv";
  const std::string problem = replace_file(csv, as_csv(table)) ? "" : error_text(errno);
  write_all(STDOUT_FILENO, as_text(table));
  if (!problem.empty())
    throw LaunchError(fmt::format("cannot write {}: {}", csv.native(), problem));

  std::size_t failed = 0;
  std::size_t unfinished = 0;
  std::size_t silent = 0;
  std::size_t started_outside = 0;
  for (const TrialRecord& entry : entries) {
    const std::optional<TrialEnd>& end = entry.end;
    started_outside += entry.started_from.empty() ? 0 : 1;
    unfinished += end ? 0 : 1;
    failed += end && end->status != 0 ? 1 : 0;
    silent +=
        end && end->status == 0 && end->metrics.size() < std::max<std::size_t>(metrics.size(), 1)
            ? 1
            : 0;
  }
  if (silent > 0) {
    say(fmt::format(
        "{} printed no {}. To fill in the table, make the script print a line such as {}=0.25 at "
        "its end",
        counted(silent, "trial"), metrics.size() > 1 ? "value for some metric" : "metric",
        metrics.empty() ? "loss" : metrics[0]));
  }
  if (started_outside > 0) {
    say(fmt::format(
        "{} started from another run's checkpoint, which the table's last column names. If you did "
        "not intend that, move the checkpoint away and run the sweep again with a new --dir",
        counted(started_outside, "trial")));
  }
  if (unlisted > 0) {
    say(
        fmt::format("the table leaves out {} of this folder that this command does not list. List "
                    "them again to see their results; they will not be rerun",
                    counted(unlisted, "earlier trial")));
  }
  if (failed > 0)
    say(fmt::format("{} failed; to try again, repeat the command with --retry-failed",
                    counted(failed, "trial")));
  if (unfinished > 0)
    say(fmt::format("{} did not finish; repeat the same command to resume",
                    counted(unfinished, "trial")));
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
        fmt::format("--per-gpu was given, but {} shows no GPU. Use --slots-per-host to set how "
                    "many trials run at once",
                    host.host));
  }
  const int cores =
      host.allotted_cpus > 0 ? std::min(hardware.cores, host.allotted_cpus) : hardware.cores;
  return std::max(cores / sweep.ranks_per_trial, 1);
}

int sweep(const Options& options) {
  const Experiments& sweep = options.experiments;
  std::vector<Trial> trials = trials_of(options);
  SweepState state(sweep.folder.empty() ? sweep_name(options.command) : sweep.folder,
                   options.dry_run);
  auto [entries, unlisted] = resume(std::move(trials), sweep, state);
  for (TrialRecord& entry : entries) {
    if (entry.end && runs_again(*entry.end, sweep)) entry.end.reset();
    if (!entry.end || sweep.metrics.empty() || !exists(state.log_of(entry))) continue;
    entry.end->metrics = metrics_in_log(state.log_of(entry), sweep.metrics);
  }
  const Outcome outcome = run_trials(options, state, entries);
  if (options.dry_run) return 0;
  const bool is_complete = show_results(state, entries, unlisted, sweep.metrics);
  if (is_complete) return 0;
  return exit_status_after(outcome.stopped_by,
                           outcome.stopped_by == 0 ? 1 : 128 + outcome.stopped_by);
}

}  // namespace roundel::launcher
