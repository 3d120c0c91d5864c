// The checks in init(): wasted hardware, and a slow start.
#include <doctest/doctest.h>

#include <future>

#include "runtime/startup/findings.hpp"
#include "runtime/startup/watch.hpp"

namespace roundel::test {
namespace {

/// One of six ranks on a Summit node, started as its guide says.
RankResources on_summit(LauncherKind launcher_kind) {
  return {.launch = {launcher_kind},
          .local_size = 6,
          .gpus = 6,
          .threads = 7,
          .own_cpus = 28,
          .own_cores = 7,
          .host_cpus = 168,
          .host_cores = 42,
          .installed_cores = 44,
          .lsf_cores = 42};
}

doctest::String only_finding(const RankResources& resources) {
  const Findings findings = examine(resources);
  REQUIRE(findings.size() == 1);
  return findings.begin()->second.c_str();
}

}  // namespace

TEST_CASE("idle GPUs are found, with the corrected line") {
  RankResources resources = on_summit(LauncherKind::kJsrun);
  CHECK(examine(resources).empty());
  resources.local_size = 1;  // jsrun -bpacked:7 -g6 -a1 -c42 -r1
  CHECK(only_finding(resources) == doctest::Contains("local_rank() is always 0"));
  CHECK(only_finding(resources) == doctest::Contains("`jsrun -r1 -a6 -g6 -c42 -bpacked:7`"));
  resources.launch.launcher_kind = LauncherKind::kSrun;
  CHECK(only_finding(resources) == doctest::Contains("--ntasks-per-node=6 --gpus-per-node=6"));
  resources.local_size = 6;
  resources.gpus = 1;  // each is shown its own
  CHECK(examine(resources).empty());
}

TEST_CASE("pinning to one core is found only where there are cores to spare") {
  RankResources resources = on_summit(LauncherKind::kOpenMpi);
  resources.own_cores = resources.threads = 1;
  CHECK(only_finding(resources) ==
        doctest::Contains("`mpirun --bind-to none` and OMP_NUM_THREADS=7"));
  resources.host_cores = 11;
  CHECK(examine(resources).empty());
  resources.launch.launcher_kind = LauncherKind::kSrun;
  CHECK(only_finding(resources) == doctest::Contains("--cpus-per-task (up to 7)"));
}

TEST_CASE("far more threads than cores is a finding, but more ranks than cores is not") {
  RankResources resources = on_summit(LauncherKind::kOpenMpi);
  resources.own_cpus = resources.threads = 168;
  resources.own_cores = 42;
  CHECK(only_finding(resources) ==
        doctest::Contains("1008 compute threads (6 ranks with 168) share 168 CPUs"));
  CHECK(only_finding(resources) == doctest::Contains("OMP_NUM_THREADS=7"));
  resources.threads = 1;
  resources.local_size = 1000;
  CHECK(examine(resources).empty());
}

TEST_CASE("a slow start-up is reported at doubling times, and last at its limit") {
  std::vector<std::string> reports;
  std::promise<void> ended;
  {
    using Seconds = StartupWatch::Seconds;
    const StartupWatch watch(Seconds(0.01), Seconds(0.03),
                             [&](const std::string& text, bool is_last) {
                               reports.push_back(text.substr(0, text.find(", which")));
                               if (is_last) ended.set_value();
                             });
    ended.get_future().wait();
  }
  CHECK(reports ==
        std::vector<std::string>{"init() has run for 0.01 s, and is waiting in MPI_Init",
                                 "init() has run for 0.02 s, and is waiting in MPI_Init",
                                 "init() has run for 0.03 s, and is waiting in MPI_Init"});
}

}  // namespace roundel::test
