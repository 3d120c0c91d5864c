// Tests of the host pool and the restart policy.
#include <csignal>

#include "launcher/recovery/policy.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

using std::chrono::seconds;

/// An elastic job on the hosts a, b and c, which have two slots each.
struct ElasticJob {
  explicit ElasticJob(std::string_view flags)
      : options(options_from(flags)), pool(options.recovery), policy(options.recovery) {
    pool.set_hosts({{"a", 2}, {"b", 2}, {"c", 2}});
  }

  /// The hosts of the next launch, or why there is none.
  std::string after(const Outcome& outcome) {
    const HostShares in_use = pool.plan({});
    const ElasticState elastic{pool, in_use, options.recovery.min_ranks.value_or(1),
                               !options.discovery_script.empty(), commits};
    const Decision decision = policy.decide(outcome, &elastic, {});
    if (!decision.restarts) return decision.notes.empty() ? "the end" : decision.notes.back();
    std::string hosts;
    for (const HostShare& share : pool.plan({})) hosts += share.host;
    return hosts;
  }

  std::string after_failure_of(int rank, const std::string& error = {},
                               std::vector<int> lost = {}) {
    return after({.status = 1,
                  .failure = Failure{rank, 1, "", true, error, !error.empty()},
                  .hellos = {},
                  .lost_ranks = std::move(lost)});
  }

  Options options;
  HostPool pool;
  RestartPolicy policy;
  bool commits = true;
};

}  // namespace

TEST_CASE("older hosts come first, and the last is cut to --max-np") {
  HostPool pool(options_from("--max-np 5").recovery);
  pool.set_hosts({{"b", 2}, {"c", 2}});
  pool.set_hosts({{"a", 2}, {"c", 2}, {"b", 2}});
  CHECK(pool.plan({}) == HostShares{{"b", 2}, {"c", 2}, {"a", 1}});
  pool.set_hosts({{"b", 1}, {"a", 2}});
  CHECK(pool.plan({}) == HostShares{{"b", 1}, {"a", 2}});
}

TEST_CASE("a cooldown doubles up to its limit") {
  HostPool pool(options_from("--min-np 1 --blacklist-cooldown-range 10 50").recovery);
  pool.set_hosts({{"a", 1}, {"b", 1}});
  for (const int length : {20, 40, 50}) {
    pool.ban("a", {});
    CHECK(pool.next_return({}) == Time(seconds(length)));
    CHECK(pool.plan(Time(seconds(length - 1))) == HostShares{{"b", 1}});
    CHECK(pool.plan(Time(seconds(length))) == HostShares{{"b", 1}, {"a", 1}});
  }
}

TEST_CASE("without --max-restarts each failure costs a host, as in Horovod") {
  ElasticJob job("--min-np 2");
  CHECK(job.after_failure_of(3) == "ac");
  CHECK(job.after_failure_of(0) == "c");
  CHECK(job.after_failure_of(1).find("too few hosts") != std::string::npos);
}

TEST_CASE("a bug does not use up the hosts, or make them wait for more") {
  ElasticJob job("--min-np 1");
  job.commits = false;
  CHECK(job.after_failure_of(0, "KeyError") == "bc");
  CHECK(job.after_failure_of(0).find("failed twice with no commit") != std::string::npos);
  const std::string flags = "--min-np 6 --host-discovery-script ./hosts";
  CHECK(ElasticJob(flags).after_failure_of(0, "KeyError").find("too few") != std::string::npos);
  CHECK(ElasticJob(flags).after_failure_of(0) == "bc");
}

TEST_CASE("with --max-restarts a host goes if it is lost or fails twice, and can be spared") {
  ElasticJob job("--min-np 2 --max-restarts 5");
  CHECK(job.after_failure_of(2) == "abc");
  CHECK(job.after_failure_of(3) == "ac");
  CHECK(job.after_failure_of(0, {}, {2, 3}) == "a");
  CHECK(job.after_failure_of(0) == "a");
  CHECK(job.after_failure_of(0) == "a");
  CHECK(job.after_failure_of(0).ends_with("the 5 restarts that --max-restarts allows"));
}

TEST_CASE("a host whose rank is silent goes at once, even if its supervisor still answers") {
  RankStatusTable table({{"b", 2}, {"c", 2}});
  table.note_milestone(0, Milestone::kFoundSilent, "2");
  for (const int rank : {0, 1, 2, 3}) table.note_exit(rank, {.exit = {1, 0}});
  const Outcome silence{.status = 1, .failure = table.first_failure(), .hellos = {}};
  REQUIRE(table.lost_ranks().empty());

  ElasticJob job("--min-np 1");
  job.commits = false;
  CHECK(job.after_failure_of(0) == "bc");
  CHECK(job.after(silence) == "b");
  CHECK(ElasticJob("--min-np 1 --max-restarts 5").after(silence) == "ac");
}

TEST_CASE("changes of hosts count towards --reset-limit alone, and signals end it all") {
  ElasticJob job("--min-np 2 --max-restarts 0 --reset-limit 2");
  const Outcome moved{.status = 75, .failure = {}, .hellos = {}, .is_for_new_hosts = true};
  CHECK(job.after(moved) == "abc");
  CHECK(job.after({.status = 1, .failure = {}, .hellos = {}, .is_cancelled = true}) == "the end");
  CHECK(job.after({128 + SIGUSR1, {}, {}}).find("scheduler's warning") != std::string::npos);
  CHECK(job.after({.status = 99, .failure = {}, .hellos = {}, .has_had_signal = true})
            .ends_with("warning signal (SIGUSR1 or SIGUSR2), so its allocation is about to end"));
  CHECK(job.after(moved) == "abc");
  CHECK(job.after(moved).ends_with("the 2 restarts that --reset-limit allows"));
}

TEST_CASE("elastic flags that contradict each other are refused") {
  CHECK_REFUSED(options_from("--min-np 3 --max-np 2"),
                "--min-np is 3, but must not be more than --max-np");
  CHECK_REFUSED(options_from("-np 3 --max-np 2"),
                "-np is 3, but must not be more than --max-np, which is 2");
  CHECK_REFUSED(options_from("--blacklist-cooldown-range 0 5"), "from 1 to 3600");
  CHECK_REFUSED(options_from("--blacklist-cooldown-range 9 5"),
                "the first value of --blacklist-cooldown-range is 9");
  CHECK_REFUSED(options_from("--max-restarts=-1"), "--max-restarts: '-1' is not a whole number");
  CHECK(options_from("--reset-limit 1").notes.size() == 1);
}

}  // namespace roundel::launcher
