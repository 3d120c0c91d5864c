#include "launcher/experiments/resumption.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <list>
#include <set>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/job/console.hpp"

namespace roundel::launcher {
namespace {

/// The stored records that have the same command and ranks, oldest first.
using Namesakes = std::list<TrialRecord>;

/// Removes and returns the record whose sources match `current`, or else one that ran with the
/// latest sources. It is removed because the same command may be listed twice, as two trials.
TrialRecord take_closest(Namesakes& records, const Sources& current) {
  auto found = std::ranges::find_if(
      records, [&](const auto& one) { return changed_source(one.sources, current).empty(); });
  if (found == records.end())
    found = std::ranges::find(records, records.back().sources, &TrialRecord::sources);
  TrialRecord record = std::move(*found);
  records.erase(found);
  return record;
}

/// Whether a trial can be rerun after an edit without asking the user: it has not run, or has run
/// once and failed at the start, as it does for a typo in the script.
bool has_nothing_to_lose(const TrialRecord& entry) {
  constexpr double kLongestStartSeconds = 60;
  return entry.attempts == 0 || (entry.attempts == 1 && entry.end && entry.end->status != 0 &&
                                 entry.end->seconds < kLongestStartSeconds);
}

void refuse_or_announce(const std::set<std::string>& changed, std::size_t outdated,
                        Experiments::IfChanged choice, const SweepState& state) {
  using enum Experiments::IfChanged;
  const std::string news =
      fmt::format("{} changed after {} in {} had run", fmt::join(changed, ", "),
                  counted(outdated, "trial"), state.folder().native());
  if (choice == kStop) {
    throw BadInput(news +
                   ". Add --if-changed rerun to run those again, or --if-changed keep if their "
                   "results and checkpoints are still valid");
  }
  say(news + (choice == kRerun ? "; those trials run again from the start, under new trial numbers"
                               : "; their results and checkpoints are kept"));
}

}  // namespace

Resumption resume(std::vector<Trial> trials, const Experiments& sweep, SweepState& state) {
  using enum Experiments::IfChanged;
  const int ranks = sweep.ranks_per_trial;
  SourceReader reader;
  std::vector<TrialRecord> to_store;
  std::map<std::pair<Words, int>, Namesakes> stored;
  int last_number = 0;
  for (auto& [number, record] : state.take_records()) {
    last_number = number;
    if (record.trial.command.empty()) continue;  // its line is damaged
    if (record.end && record.attempts == 0) {
      // Version 1 of the state has no sources, so its results are taken to be of the current ones.
      record.attempts = 1;
      record.sources = reader.read(record.trial.command);
      to_store.push_back(record);
    }
    stored[{record.trial.command, record.ranks}].push_back(std::move(record));
  }

  Resumption result;
  std::set<std::string> changed;
  std::size_t outdated = 0;
  for (Trial& trial : trials) {
    const Sources current = reader.read(trial.command);
    Namesakes& namesakes = stored[{trial.command, ranks}];
    const bool is_new = namesakes.empty();
    TrialRecord entry =
        is_new ? TrialRecord{trial, ++last_number, ranks} : take_closest(namesakes, current);
    const std::string source = changed_source(entry.sources, current);
    const bool is_blank =
        entry.sources != current && sweep.if_changed != kKeep && has_nothing_to_lose(entry);
    if (is_blank) {
      entry = {trial, entry.number, ranks};
    } else if (!source.empty()) {
      changed.insert(source);
      ++outdated;
      if (sweep.if_changed == kRerun) entry = {trial, ++last_number, ranks};
      if (sweep.if_changed == kKeep) entry.sources = current;
    }
    if (is_new || !source.empty()) to_store.push_back(entry);
    // Sources are stored only once a trial starts, so an edit before then does not outdate it.
    if (entry.attempts == 0) entry.sources = current;
    entry.trial = std::move(trial);
    result.entries.push_back(std::move(entry));
  }
  if (outdated > 0) refuse_or_announce(changed, outdated, sweep.if_changed, state);
  state.record(to_store);

  for (const TrialRecord& entry : result.entries) stored.erase({entry.trial.command, ranks});
  for (const auto& [key, records] : stored) {
    if (std::ranges::any_of(records, [](auto& one) { return one.end.has_value(); }))
      ++result.unlisted;
  }
  return result;
}

}  // namespace roundel::launcher
