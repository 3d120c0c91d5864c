#include "runtime/watchdog/absences.hpp"

#include <algorithm>

namespace roundel::watchdog {
namespace {

/// The ranks that have submitted one operation and expect the same ranks to match it.
struct Callers {
  SharedRanks expected;
  RankSet ranks;
  bool is_message = false;
};

/// The members of each process set whose absence would show: those that have not joined, and whose
/// status lists all that they may have submitted.
std::map<int, SharedRanks> expected_in_each_set(const Statuses& statuses) {
  std::map<int, SharedRanks> members;
  std::map<int, RankSet> joined;
  RankSet listed_all;
  for (const auto& [rank, status] : statuses) {
    members.insert(status.members.begin(), status.members.end());
    if (status.unlisted == 0 || status.is_blocked) listed_all.merge(RankSet(rank));
    for (const Status::PendingOperation& operation : status.pending) {
      if (operation.kind == Kind::kJoin) joined[operation.set].merge(RankSet(rank));
    }
  }
  for (auto& [set, ranks] : members) {
    ranks = SharedRanks(ranks->without(joined[set]).shared_with(listed_all));
  }
  return members;
}

RankSet union_of(const std::vector<RankSet>& sets) {
  std::vector<int> ranks;
  for (const RankSet& set : sets) std::ranges::copy(set.list(), std::back_inserter(ranks));
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return RankSet::of(ranks);
}

}  // namespace

Absences::Absences(const Statuses& statuses, Time least_age) {
  /// What is known of one operation. Sends or receives of one title may differ in their partners.
  struct Pending {
    Time age{};
    std::map<SharedRanks::Key, Callers> by_expected;
  };
  std::map<int, SharedRanks> members = expected_in_each_set(statuses);
  for (const auto& [rank, status] : statuses) {
    if (status.is_blocked) blocked_.merge(RankSet(rank));
  }
  // Any one partner can end a receive from any rank. While some partners are still running, those
  // that are blocked are not to blame for it.
  std::map<SharedRanks::Key, SharedRanks> running;
  const auto awaited_among = [&](const SharedRanks& partners) {
    const auto [entry, is_new] = running.try_emplace(partners.key());
    if (is_new) entry->second = SharedRanks(partners->without(blocked_));
    return entry->second->empty() ? partners : entry->second;
  };
  std::map<OperationKey, Pending> operations;
  for (const auto& [rank, status] : statuses) {
    for (const Status::PendingOperation& operation : status.pending) {
      Pending& pending = operations[{operation.set, operation.title}];
      pending.age = std::max(pending.age, operation.age);
      const bool is_message = is_point_to_point(operation.kind);
      SharedRanks expected = is_message ? operation.partners : members[operation.set];
      if (is_message && status.is_blocked) expected = awaited_among(expected);
      pending.by_expected.try_emplace(expected.key(), Callers{expected, {}, is_message})
          .first->second.ranks.merge(RankSet(rank));
    }
  }
  std::map<SharedRanks::Key, std::size_t> sizes;
  for (const auto& [key, pending] : operations) {
    if (pending.age < least_age) continue;
    for (const auto& [expected, callers] : pending.by_expected) {
      std::size_t& size = sizes[expected];
      if (size == 0) size = callers.expected->size();
      // A receive from any rank does not wait for its own rank, but another rank's does.
      const bool are_present = !callers.is_message || (size > 1 && callers.ranks.size() == 1);
      RankSet present = are_present ? callers.ranks.shared_with(*callers.expected) : RankSet();
      if (present.size() == size) continue;
      calls_.emplace(key, Call{callers.expected, std::move(present)});
      longest_wait_ = std::max(longest_wait_, pending.age);
    }
  }
}

RankSet Absences::from(const OperationKey& key) const {
  std::vector<RankSet> absent;
  for (auto [entry, end] = calls_.equal_range(key); entry != end; ++entry) {
    absent.push_back(entry->second.expected->without(entry->second.present));
  }
  return union_of(absent);
}

RankSet Absences::from_any() const {
  std::map<SharedRanks::Key, Call> together;  // with the ranks that are present at all its calls
  for (const auto& [key, call] : calls_) {
    RankSet& present = together.try_emplace(call.expected.key(), call).first->second.present;
    present = present.shared_with(call.present);
  }
  std::vector<RankSet> absent;
  absent.reserve(together.size());
  for (const auto& [key, call] : together) absent.push_back(call.expected->without(call.present));
  return union_of(absent);
}

std::vector<OperationKey> Absences::lacking_on(int rank) const {
  std::vector<OperationKey> keys;
  for (const auto& [key, call] : calls_) {
    const bool is_absent = call.expected->contains(rank) && !call.present.contains(rank);
    if (is_absent && (keys.empty() || keys.back() != key)) keys.push_back(key);
  }
  return keys;
}

}  // namespace roundel::watchdog
