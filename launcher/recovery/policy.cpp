#include "launcher/recovery/policy.hpp"

#include <fmt/format.h>

#include <set>
#include <utility>

#include "common/text.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {
namespace {

Decision give_up_because(std::string_view reason) {
  return {false, {fmt::format("the job is not started again: {}", reason)}};
}

const std::string& host_of(int rank, const HostShares& shares) {
  auto share = shares.begin();
  while (rank >= share->ranks) rank -= share++->ranks;
  return share->host;
}

}  // namespace

Decision RestartPolicy::decide(const Outcome& outcome, const ElasticState* elastic, Time time) {
  if (outcome.status == 0 || outcome.is_cancelled) return {};
  if (outcome.has_had_signal || is_warning(outcome.status - 128)) {
    return give_up_because(
        "it has had a scheduler's warning signal (SIGUSR1 or SIGUSR2), so its allocation is about "
        "to end");
  }
  if (restarts_ == recovery_.reset_limit) {
    return give_up_because(
        fmt::format("it has had the {} that --reset-limit allows", counted(restarts_, "restart")));
  }
  Decision decision =
      outcome.is_for_new_hosts ? Decision{true} : after_failure(outcome, elastic, time);
  if (decision.restarts) ++restarts_;
  return decision;
}

Decision RestartPolicy::after_failure(const Outcome& outcome, const ElasticState* elastic,
                                      Time time) {
  if (outcome.status == 126 || outcome.status == 127) {
    return give_up_because("its command cannot be run");
  }
  if (failures_++ == recovery_.max_restarts) {
    return give_up_because(fmt::format("it has had the {} that --max-restarts allows",
                                       counted(failures_ - 1, "restart")));
  }
  return elastic == nullptr ? Decision{true} : leave_out_hosts(outcome, *elastic, time);
}

// Decides which hosts to blacklist after a failure. Without --max-restarts it follows Horovod, and
// blacklists the failed rank's host every time. With it, a host is blacklisted only if it was lost
// or has failed twice in a row.
Decision RestartPolicy::leave_out_hosts(const Outcome& outcome, const ElasticState& elastic,
                                        Time time) {
  const bool has_budget = recovery_.max_restarts.has_value();
  std::set<std::string> suspects;
  for (const int rank : outcome.lost_ranks) suspects.insert(host_of(rank, elastic.in_use));
  // A silent rank's host counts as lost. Its supervisor may still answer, over another network than
  // the ranks use.
  if (suspects.empty() && outcome.failure && outcome.failure->was_silent)
    suspects.insert(host_of(outcome.failure->rank, elastic.in_use));
  const bool are_lost = !suspects.empty();
  if (std::exchange(was_last_a_failure_, !are_lost) && !are_lost && !elastic.has_made_progress &&
      !has_budget) {
    return give_up_because(
        "it has failed twice with no commit in between, so the cause is probably the program and "
        "not a host. To keep trying, add --max-restarts");
  }
  if (!are_lost && outcome.failure) suspects.insert(host_of(outcome.failure->rank, elastic.in_use));
  const std::string failed_host = suspects.empty() ? "" : *suspects.begin();
  const bool is_repeated = std::exchange(last_failed_host_, failed_host) == failed_host;
  if (has_budget && !are_lost && !is_repeated) return {true};

  HostPool rest = elastic.pool;
  Decision decision{true};
  for (const std::string& host : suspects) decision.notes.push_back(rest.ban(host, time));
  const int ranks_left = count_ranks(rest.plan(time));
  const bool has_exited = outcome.failure && outcome.failure->has_exited;
  // If too few hosts remain, wait for more only if they can come, and not after an error in the
  // program itself.
  const bool is_worth_a_wait =
      (are_lost || !has_budget) &&
      (recovery_.cooldown || (elastic.has_discovery && ranks_left > 0 && !has_exited));
  if (!suspects.empty() && (ranks_left >= elastic.min_ranks || is_worth_a_wait)) {
    elastic.pool = std::move(rest);
    return decision;
  }
  if (has_budget) return {true};
  return give_up_because(
      "too few hosts would remain without the one that failed. To retry on the same hosts, add "
      "--max-restarts");
}

}  // namespace roundel::launcher
