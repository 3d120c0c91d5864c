#include "launcher/experiments/sweep.hpp"

#include <fmt/format.h>

#include <csignal>

#include "common/report_files.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/logs.hpp"
#include "launcher/experiments/metrics.hpp"
#include "launcher/experiments/queue.hpp"
#include "launcher/experiments/results.hpp"
#include "launcher/experiments/slot.hpp"
#include "launcher/input/text_file.hpp"
#include "launcher/job/console.hpp"
#include "launcher/recovery/fleet.hpp"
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

/// So the same command resumes. The hash is FNV-1a, and must never change.
std::string default_folder(const Words& command) {
  std::uint32_t hash = 2166136261;
  for (const unsigned char byte : join_shell_words(command)) hash = (hash ^ byte) * 16777619;
  return fmt::format("sweep-{:08x}", hash);
}

/// A scheduler may signal a trial before its slot, so those count as interrupted.
bool runs_again(const TrialEnd& end, const Experiments& sweep) {
  return end.status != 0 &&
         (sweep.retries_failed || end.status == 128 + SIGTERM || is_warning(end.status - 128));
}

/// One rank for each slot, and no more than there are trials, which are dealt round the hosts.
Shares lay_out_slots(Options options, std::size_t trials) {
  const std::optional<int> usual = std::exchange(options.slots_per_host, 1);
  Hosts named = options.hosts;
  for (Host& host : options.hosts) host.slots.reset();
  Runner runner(options);
  Shares shares = runner.layout().shares;
  const bool knows_all = usual || (!named.empty() && std::ranges::all_of(named, [](auto& host) {
                           return host.slots.has_value();
                         }));
  if (knows_all && options.experiments.trials_per_gpu) {
    throw BadInput("--per-gpu and the hosts' slots both say how many trials run at once; give one");
  }
  const std::vector<Shape> shapes =
      knows_all ? std::vector<Shape>(shares.size()) : runner.survey(shares);
  const bool has_gpus =
      std::ranges::any_of(shapes, [](const Shape& shape) { return shape.gpus > 0; });
  std::vector<int> room;
  const ThisHost this_host(current_environment());
  for (std::size_t at = 0; at < shares.size(); ++at) {
    const auto host = std::ranges::find_if(named, [&](const Host& one) {
      return one.name == shares[at].host ||
             (this_host.is(one.name) && this_host.is(shares[at].host));
    });
    const std::optional<int> given = host != named.end() && host->slots ? host->slots : usual;
    room.push_back(given ? *given
                   : has_gpus && shapes[at].gpus == 0
                       ? 0
                       : count_slots(options, shares[at], shapes[at]));
    shares[at].ranks = 0;
  }
  for (int round = 0; trials > 0 && round < std::ranges::max(room); ++round) {
    for (std::size_t at = 0; at < shares.size() && trials > 0; ++at) {
      if (round >= room[at]) continue;
      ++shares[at].ranks;
      --trials;
    }
  }
  std::erase_if(shares, [](const Share& share) { return share.ranks == 0; });
  return shares;
}

Outcome run_trials(const Options& options, Journal& journal, std::vector<Entry>& entries) {
  const auto left = static_cast<std::size_t>(
      std::ranges::count_if(entries, [](const Entry& entry) { return !entry.end; }));
  const std::string folder = journal.folder();
  if (left < entries.size()) {
    say(fmt::format("{} of {} had ended in {}; to start afresh, remove it or use --dir",
                    entries.size() - left, counted(entries.size(), "trial"), folder));
  }
  if (left == 0) return {};
  const Shares shares = lay_out_slots(options, left);
  say(fmt::format("{} to run, {} at a time on {}, with logs in {}/logs", counted(left, "trial"),
                  count_ranks(shares), counted(shares.size(), "host"), folder));
  const int ranks = options.experiments.ranks_per_trial;
  if (options.dry_run) {
    for (const Entry& entry : entries) {
      if (!entry.end) write_all(STDOUT_FILENO, join_shell_words(command_of(entry, ranks)) + '\n');
    }
    return {};
  }
  Options job = pinned_to(options, shares);
  Queue queue(options, Runner(job).stays_on_this_host(), journal, entries);
  job.command = {own_path(), kSlotCommand};
  job.variables[kQueueVariable] = queue.invitation().text();
  job.variables[kTrialRanksVariable] = std::to_string(ranks);
  return Runner(job).run(&queue);
}

/// Returns whether every trial has finished.
bool show_results(const Journal& journal, const std::vector<Entry>& entries, const Words& metrics) {
  const Table table = tabulate(entries);
  const std::filesystem::path csv = journal.folder() / "results.csv";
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
  if (const std::size_t earlier = journal.count_ended_but_not_enrolled(); earlier > 0) {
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

int count_slots(const Options& options, const Share& host, const Shape& shape) {
  const Experiments& sweep = options.experiments;
  const int gpus = options.gpus.empty() ? shape.gpus : static_cast<int>(options.gpus.size());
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
      host.allotted_cpus > 0 ? std::min(shape.cores, host.allotted_cpus) : shape.cores;
  return std::max(cores / sweep.ranks_per_trial, 1);
}

int sweep(const Options& options) {
  const Experiments& sweep = options.experiments;
  std::vector<Trial> trials = trials_of(options);
  Journal journal(sweep.folder.empty() ? default_folder(options.command) : sweep.folder,
                  options.dry_run);
  std::vector<Entry> entries = journal.enrol(std::move(trials), sweep.ranks_per_trial);
  for (Entry& entry : entries) {
    if (entry.end && runs_again(*entry.end, sweep)) entry.end.reset();
    if (!entry.end || sweep.metrics.empty() || !exists(journal.log_of(entry))) continue;
    entry.end->metrics = find_metrics(read_end_of(journal.log_of(entry)), sweep.metrics);
  }
  const Outcome outcome = run_trials(options, journal, entries);
  if (options.dry_run) return 0;
  const bool is_complete = show_results(journal, entries, sweep.metrics);
  if (is_complete) return 0;
  return exit_status_after(outcome.stopped_by,
                           outcome.stopped_by == 0 ? 1 : 128 + outcome.stopped_by);
}

}  // namespace roundel::launcher
