#include "runtime/watchdog/diagnosis.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "common/text.hpp"
#include "runtime/base/set_ids.hpp"
#include "runtime/watchdog/absences.hpp"

namespace roundel::watchdog {
namespace {

constexpr std::size_t kMostRows = 12;
constexpr std::size_t kMostTitlesInRow = 6;

std::string words_for(const OperationKey& key) {
  const auto& [set, title] = key;
  return set == 0 || is_rendezvous(set) ? title : fmt::format("{} in {}", title, name_of_set(set));
}

/// A row of the deadlock table: the ranks that wait for one operation at one line of the program.
struct WaitRow {
  const Status::PendingOperation* wait;
  RankSet ranks;
};

std::vector<WaitRow> rows_of(const Statuses& statuses, const RankSet& ranks) {
  std::vector<WaitRow> rows;
  std::map<std::tuple<int, std::string_view, std::string_view>, std::size_t> row_of;
  for (const int rank : ranks.list()) {
    for (const Status::PendingOperation& operation : statuses.at(rank).pending) {
      if (!operation.is_awaited) continue;
      const auto [entry, is_new] = row_of.try_emplace(
          {operation.set, operation.title, operation.call_site.line}, rows.size());
      if (is_new) rows.push_back({&operation, {}});
      rows[entry->second].ranks.merge(RankSet(rank));
    }
  }
  return rows;
}

std::string table_of(const std::vector<WaitRow>& rows, const Absences& absences) {
  std::vector<std::vector<std::string>> lines{{"Who", "Waits for", "At", "Not submitted by"}};
  for (std::size_t index = 0; index < std::min(rows.size(), kMostRows); ++index) {
    const Status::PendingOperation& wait = *rows[index].wait;
    const RankSet absent = absences.from({wait.set, wait.title});
    lines.push_back({rows[index].ranks.describe(), words_for({wait.set, wait.title}),
                     wait.call_site.line.empty() ? "-" : wait.call_site.line,
                     absent.empty() ? "-" : absent.describe()});
  }
  const std::string columns = in_columns(lines);
  std::string table = fmt::format("  {}\n", fmt::join(split(trimmed(columns), '\n'), "\n  "));
  if (rows.size() > kMostRows) table += fmt::format("  and {} more\n", rows.size() - kMostRows);
  return table;
}

/// Finds a pending send whose matching receive is pending too, which no mistake in the program can
/// cause. Returns the likely cause, or an empty string if there is no such pair.
std::string explain_lost_message(const Statuses& statuses, const RankSet& deadlocked) {
  std::multimap<std::tuple<int, int, std::int64_t>, int> senders;  // by receiver, set and tag
  const std::vector<int> ranks = deadlocked.list();
  for (const int rank : ranks) {
    for (const Status::PendingOperation& send : statuses.at(rank).pending) {
      if (send.kind != Kind::kSend || send.partners->empty()) continue;
      senders.emplace(std::tuple(send.partners->lowest(), send.set, send.tag), rank);
    }
  }
  for (const int rank : ranks) {
    for (const Status::PendingOperation& receive : statuses.at(rank).pending) {
      if (receive.kind != Kind::kReceive) continue;
      for (auto [sender, end] = senders.equal_range({rank, receive.set, receive.tag});
           sender != end; ++sender) {
        if (!receive.partners->contains(sender->second)) continue;
        return fmt::format(
            "the network. Rank {} is sending to rank {}, which has made the matching receive, but "
            "the message has not arrived. Check the link and any firewall between their hosts",
            sender->second, rank);
      }
    }
  }
  return {};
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
           "the same tag and in the same group, before it waits for anything else from this one. "
           "If the calls do match, check the network between the two hosts";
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
           "Operations match by name, so give the call the same name on every rank";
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

/// Returns the `blocked` ranks that nothing can release. A rank may be released if it waits for one
/// that is not blocked, or for one that may itself be released. Each set of ranks is looked at
/// once, however many ranks wait for it.
RankSet those_beyond_release(const Statuses& statuses, const RankSet& blocked) {
  /// A set of ranks, and the blocked ranks that it would release.
  struct Need {
    SharedRanks ranks;
    std::vector<int> waiters;
  };
  std::map<SharedRanks::Key, Need> needs;
  for (const int rank : blocked.list()) {
    for (const SharedRanks& ranks : statuses.at(rank).needed()) {
      needs.try_emplace(ranks.key(), Need{ranks, {}}).first->second.waiters.push_back(rank);
    }
  }
  std::vector<Need*> may_be_met;
  std::map<int, std::vector<Need*>> needs_of;  // by the blocked rank that is needed
  for (auto& [key, need] : needs) {
    if (!need.ranks->without(blocked).empty()) {
      may_be_met.push_back(&need);
      continue;
    }
    for (const int rank : need.ranks->list()) needs_of[rank].push_back(&need);
  }
  std::set<int> released;
  while (!may_be_met.empty()) {
    const std::vector<int> waiters = std::exchange(may_be_met.back()->waiters, {});
    may_be_met.pop_back();
    for (const int rank : waiters) {
      if (released.insert(rank).second) {
        std::ranges::copy(needs_of[rank], std::back_inserter(may_be_met));
      }
    }
  }
  return blocked.without(RankSet::of({released.begin(), released.end()}));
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
  return those_beyond_release(now, blocked);
}

std::string explain_deadlock(const Statuses& statuses, const RankSet& deadlocked) {
  const std::vector<WaitRow> rows = rows_of(statuses, deadlocked);
  const bool has_join = statuses.at(deadlocked.lowest()).has_join;
  const std::string lost_message = explain_lost_message(statuses, deadlocked);
  // The watchdog cannot see a thread that has yet to make its first call. A script written for
  // torch.distributed is the likeliest to have one, so only such a script gets that hint.
  return fmt::format(
      "deadlock: {} wait for each other, and nothing can become ready.\n{}Likely cause: {}.{}",
      deadlocked.describe(), table_of(rows, Absences(statuses, {})),
      lost_message.empty() ? likely_cause(rows, has_join) : lost_message,
      has_join || !lost_message.empty() ? ""
                                        : " If another thread would have made the missing call "
                                          "later, raise ROUNDEL_DEADLOCK_SECONDS.");
}

Lateness find_lateness(const Statuses& statuses, Time age) {
  const Absences absences(statuses, age);
  const RankSet absent = absences.from_any();
  Lateness lateness{absent.without(absences.blocked()), "Missing ranks:", absences.longest_wait()};
  if (lateness.ranks.empty()) lateness.ranks = absent;
  const std::vector<int> ranks = absent.list();
  for (std::size_t row = 0; row < std::min(ranks.size(), kMostRows); ++row) {
    const std::vector<OperationKey> keys = absences.lacking_on(ranks[row]);
    std::vector<std::string> titles(std::min(keys.size(), kMostTitlesInRow));
    std::transform(keys.begin(), keys.begin() + std::ssize(titles), titles.begin(), words_for);
    lateness.listing += fmt::format("\n{}: [{}{}]", ranks[row], fmt::join(titles, ", "),
                                    keys.size() > titles.size() ? " ..." : "");
  }
  if (ranks.size() > kMostRows)
    lateness.listing += fmt::format("\nand {} more", ranks.size() - kMostRows);
  return lateness;
}

RankSet find_stalled_transfers(const Statuses& statuses, Time age) {
  RankSet stalled;
  for (const auto& [rank, status] : statuses) {
    if (status.stalled_for >= age) stalled.merge(RankSet(rank));
  }
  return stalled;
}

std::string explain_silence(const RankSet& silent, int asker, Time time) {
  const bool is_one = silent.size() == 1;
  return fmt::format(
      "{} {} not responding: rank {} has had no answer for {} s. A rank that is only late still "
      "answers, so {} stopped or frozen, or a host or a network link is down",
      silent.describe(), is_one ? "is" : "are", asker, in_seconds(time),
      is_one ? "its process is" : "their processes are");
}

std::string explain_lateness(const Lateness& lateness, std::string_view outcome) {
  const bool is_one = lateness.ranks.size() == 1;
  return fmt::format(
      "{} {} late: others have waited {} s. {}, and may be validating, saving or loading data. "
      "{}.\n{}",
      lateness.ranks.describe(), is_one ? "is" : "are", in_seconds(lateness.longest_wait),
      is_one ? "It responds" : "They respond", outcome, lateness.listing);
}

std::string explain_stalled_transfer(const Statuses& statuses, const RankSet& stalled, Time time,
                                     std::string_view outcome) {
  const bool uses_gpu =
      std::ranges::any_of(stalled.list(), [&](int rank) { return statuses.at(rank).uses_gpu; });
  return fmt::format(
      "on {}, {} has not moved for {} s, although every rank responds. {}. {}", stalled.describe(),
      uses_gpu ? "a transfer or GPU work" : "a transfer", in_seconds(time),
      uses_gpu ? "Look for a hung GPU, or a fault in the network that NCCL uses (NCCL_DEBUG=INFO)"
               : "Look for a fault in the network between the hosts, or for a host that is out of "
                 "memory and swapping",
      outcome);
}

}  // namespace roundel::watchdog
