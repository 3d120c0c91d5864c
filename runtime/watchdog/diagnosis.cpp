#include "runtime/watchdog/diagnosis.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "common/text.hpp"
#include "runtime/base/set_ids.hpp"

namespace roundel::watchdog {
namespace {

constexpr std::size_t kMostRows = 12;
constexpr std::size_t kMostTitlesInRow = 6;

/// Identifies an operation across ranks, by its process set and title.
using OperationKey = std::pair<int, std::string>;

std::string words_for(const OperationKey& key) {
  const auto& [set, title] = key;
  return set == 0 || is_rendezvous(set) ? title : fmt::format("{} in {}", title, name_of_set(set));
}

/// For each pending operation, the members that are known not to have submitted it.
std::map<OperationKey, RankSet> find_absentees(const Statuses& statuses) {
  std::map<OperationKey, RankSet> submitters;
  std::map<OperationKey, RankSet> partners;
  std::map<int, RankSet> members;
  std::map<int, RankSet> joined;
  RankSet listed_all;
  for (const auto& [rank, status] : statuses) {
    members.insert(status.members.begin(), status.members.end());
    if (status.unlisted == 0 || status.is_blocked) listed_all.merge(RankSet(rank));
    for (const Status::PendingOperation& operation : status.pending) {
      if (is_point_to_point(operation.kind)) {
        partners[{operation.set, operation.title}].merge(operation.partners);
        continue;
      }
      submitters[{operation.set, operation.title}].merge(RankSet(rank));
      if (operation.kind == Kind::kJoin) joined[operation.set].merge(RankSet(rank));
    }
  }
  for (auto& [key, ranks] : submitters) {
    const RankSet absent = members[key.first].without(ranks).without(joined[key.first]);
    ranks = absent.shared_with(listed_all);
  }
  submitters.merge(partners);
  return submitters;
}

/// A row of the deadlock table: the ranks that wait for one operation at one line of the program.
struct WaitRow {
  const Status::PendingOperation* wait;
  RankSet ranks;

  [[nodiscard]] bool is(const Status::PendingOperation& other) const {
    return wait->set == other.set && wait->title == other.title &&
           wait->call_site.line == other.call_site.line;
  }
};

std::vector<WaitRow> rows_of(const Statuses& statuses, const RankSet& ranks) {
  std::vector<WaitRow> rows;
  for (const int rank : ranks.list()) {
    for (const Status::PendingOperation& operation : statuses.at(rank).pending) {
      if (!operation.is_awaited) continue;
      auto row = std::find_if(rows.begin(), rows.end(),
                              [&](const WaitRow& other) { return other.is(operation); });
      if (row == rows.end()) row = rows.insert(row, {&operation, {}});
      row->ranks.merge(RankSet(rank));
    }
  }
  return rows;
}

std::string table_of(const std::vector<WaitRow>& rows,
                     const std::map<OperationKey, RankSet>& absentees) {
  std::vector<std::vector<std::string>> lines{{"Who", "Waits for", "At", "Not submitted by"}};
  for (std::size_t index = 0; index < std::min(rows.size(), kMostRows); ++index) {
    const Status::PendingOperation& wait = *rows[index].wait;
    const RankSet& absent = absentees.at({wait.set, wait.title});
    lines.push_back({rows[index].ranks.describe(), words_for({wait.set, wait.title}),
                     wait.call_site.line.empty() ? "-" : wait.call_site.line,
                     absent.empty() ? "-" : absent.describe()});
  }
  const std::string columns = in_columns(lines);
  std::string table = fmt::format("  {}\n", fmt::join(split(trimmed(columns), '\n'), "\n  "));
  if (rows.size() > kMostRows) table += fmt::format("  and {} more\n", rows.size() - kMostRows);
  return table;
}

std::string likely_cause(const std::vector<WaitRow>& rows, bool has_join) {
  const auto all = [&](auto holds) {
    return std::all_of(rows.begin(), rows.end(),
                       [&](const WaitRow& row) { return holds(*row.wait); });
  };
  if (all([](auto& wait) { return wait.kind == Kind::kSend; })) {
    return "every rank sends before it receives, and a send ends only once it has been received. "
           "Let one side receive first, or make the sends asynchronous";
  }
  const bool are_collectives = all([](auto& wait) { return !is_point_to_point(wait.kind); });
  if (!are_collectives) {
    return "a send or a receive has no partner. The other rank must make the opposite call, with "
           "the same tag and in the same group, before it waits for anything else from this one";
  }
  const Status::PendingOperation& first = *rows.front().wait;
  // A condition that guards every rank's call cannot be what made them diverge.
  const bool guards_differ =
      !all([&](auto& wait) { return wait.call_site.guard == first.call_site.guard; });
  const bool is_one_unguarded = !all([](auto& wait) { return !wait.call_site.guard.empty(); });
  const bool are_alike = all([&](auto& wait) {
    return wait.is_named && wait.kind == first.kind && wait.set == first.set;
  });
  const bool are_new = all([](auto& wait) { return !wait.is_repeat; });
  const bool share_a_line = !first.call_site.line.empty() && all([&](auto& wait) {
    return wait.call_site.line == first.call_site.line;
  });

  const bool are_branches = guards_differ && !is_one_unguarded;

  if (are_alike && (share_a_line || (are_new && (are_branches || first.call_site.line.empty())))) {
    return "the names differ between ranks, or blocking calls are made in different orders. "
           "Operations match by name, so give every rank's call the same one";
  }
  if (guards_differ) {
    const WaitRow& row = *std::find_if(rows.begin(), rows.end(), [](const WaitRow& other) {
      return !other.wait->call_site.guard.empty();
    });
    return fmt::format(
        "on {}, the collective is under {}. Every rank must make the call: move it out of the "
        "condition, and keep only the printing or saving inside",
        row.ranks.describe(), row.wait->call_site.guard);
  }
  if (!all([&](auto& wait) { return wait.set == first.set; })) {
    return "the ranks make blocking calls on their process sets in different orders. Use one "
           "order on every rank, or asynchronous calls";
  }
  if (!are_new) {
    return fmt::format(
        "uneven batches, so that some ranks have left a loop which others are still in. {}. "
        "Otherwise look for a collective under `if rank == 0`",
        has_join ? "Call join() after the loop, or give every rank the same number of batches"
                 : "Give every rank the same number of batches, as DistributedSampler does, and "
                   "let none skip a step or stop early by itself");
  }
  return fmt::format(
      "a collective that only some ranks call, as under `if rank == 0`. Every rank must make the "
      "same calls, {}",
      has_join ? "under the same names" : "in the same order");
}

}  // namespace

RankSet find_deadlock(const Statuses& before, const Statuses& now, Time grace) {
  RankSet blocked;
  for (const auto& [rank, status] : now) {
    const auto earlier = before.find(rank);
    if (earlier != before.end() && earlier->second.is_blocked && status.is_blocked &&
        earlier->second.activity == status.activity && status.quiet_for >= grace) {
      blocked.merge(RankSet(rank));
    }
  }
  // Drop any rank that shares pending work with a rank that is not blocked, which may release it.
  // Repeat until nothing changes.
  for (std::size_t size = 0; std::exchange(size, blocked.size()) != blocked.size();) {
    for (const int rank : blocked.list()) {
      if (!now.at(rank).needed().without(blocked).empty()) blocked = blocked.without(RankSet(rank));
    }
  }
  return blocked;
}

std::string explain_deadlock(const Statuses& statuses, const RankSet& deadlocked) {
  const std::vector<WaitRow> rows = rows_of(statuses, deadlocked);
  const bool has_join = statuses.at(deadlocked.lowest()).has_join;
  // A script for torch.distributed was not written with the watchdog's rule on threads in mind.
  return fmt::format(
      "deadlock: {} wait for each other, and nothing can become ready.\n{}"
      "Likely cause: {}.{}",
      deadlocked.describe(), table_of(rows, find_absentees(statuses)), likely_cause(rows, has_join),
      has_join ? "" : " If another thread was to end the wait, raise ROUNDEL_DEADLOCK_SECONDS.");
}

Lateness find_lateness(const Statuses& statuses, Time age) {
  std::map<OperationKey, Time> ages;
  RankSet waiting;
  for (const auto& [rank, status] : statuses) {
    if (status.is_blocked) waiting.merge(RankSet(rank));
    for (const Status::PendingOperation& operation : status.pending) {
      Time& oldest = ages[{operation.set, operation.title}];
      oldest = std::max(oldest, operation.age);
    }
  }
  RankSet absent;
  Time longest{};
  std::map<int, std::vector<std::string>> lacking;
  for (const auto& [key, ranks] : find_absentees(statuses)) {
    if (ages[key] < age || ranks.empty()) continue;
    longest = std::max(longest, ages[key]);
    absent.merge(ranks);
    for (const int rank : ranks.list()) lacking[rank].push_back(words_for(key));
  }
  Lateness lateness{absent.without(waiting), "Missing ranks:", longest};
  if (lateness.ranks.empty()) lateness.ranks = absent;
  std::size_t rows = 0;
  for (auto& [rank, titles] : lacking) {
    if (++rows > kMostRows) break;
    const bool has_more = titles.size() > kMostTitlesInRow;
    titles.resize(std::min(titles.size(), kMostTitlesInRow));
    lateness.listing +=
        fmt::format("\n{}: [{}{}]", rank, fmt::join(titles, ", "), has_more ? " ..." : "");
  }
  if (rows > kMostRows)
    lateness.listing += fmt::format("\nand {} more", lacking.size() - kMostRows);
  return lateness;
}

RankSet find_stalled_transfers(const Statuses& statuses, Time age) {
  RankSet stalled;
  for (const auto& [rank, status] : statuses) {
    if (status.stalled_for >= age) stalled.merge(RankSet(rank));
  }
  return stalled;
}

}  // namespace roundel::watchdog
