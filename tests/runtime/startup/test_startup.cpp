// The checks in init(): wasted hardware, and a slow start.
#include <doctest/doctest.h>

#include <future>

#include "common/gpus.hpp"
#include "runtime/startup/findings.hpp"
#include "runtime/startup/watch.hpp"
#include "tests/support/file_tree.hpp"

namespace roundel::test {
namespace {

/// One of six ranks on a Summit node, started as its guide says.
Situation on_summit(Starter starter) {
  return {.origin = {starter},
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

doctest::String only_finding(const Situation& situation) {
  const Findings findings = examine(situation);
  REQUIRE(findings.size() == 1);
  return findings.begin()->second.c_str();
}

}  // namespace

TEST_CASE("the innermost launcher is the one that counts") {
  Environment environment{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}};
  CHECK(Origin::of(environment).starter == Starter::kNone);  // a batch script
  environment = {{"SLURM_STEP_NUM_TASKS", "9"},
                 {"SLURM_PROCID", "8"},
                 {"PMI_RANK", "8"},
                 {"SLURM_NODEID", "2"},
                 {"SLURM_STEP_TASKS_PER_NODE", "4(x2),1"}};
  CHECK(Origin::of(environment).starter == Starter::kSrun);
  CHECK(Origin::of(environment).local_size == 1);
  environment.insert({{"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_RANK", "3"}});
  CHECK(Origin::of(environment).rank == 3);
  environment[kStarterVariable] = std::to_string(static_cast<int>(Starter::kSrun));
  CHECK(Origin::of(environment).rank == 8);
  environment["TORCHELASTIC_RUN_ID"] = "x";
  CHECK(!Origin::of(environment).offers_mpi());
  CHECK(Origin::of({{"WORLD_SIZE", "3"}}).size == 1);
}

TEST_CASE("a container's quota is read from either kind of cgroup") {
  CHECK(cpu_quota(FileTree({{"fs/cgroup/cpu.max", "250000 100000"}}).root) == 3);
  CHECK(!cpu_quota(FileTree({{"fs/cgroup/cpu.max", "max 100000"}}).root));
  for (const bool is_limited : {true, false}) {
    const FileTree sys({{"fs/cgroup/cpu/cpu.cfs_quota_us", is_limited ? "200000" : "-1"},
                        {"fs/cgroup/cpu/cpu.cfs_period_us", "100000"}});
    CHECK(cpu_quota(sys.root).value_or(0) == (is_limited ? 2 : 0));
  }
}

TEST_CASE("GPUs are counted as CUDA would") {
  const FileTree dev({{"nvidia0", ""}, {"nvidia12", ""}, {"nvidiactl", ""}, {"nvidia-uvm", ""}});
  CHECK(count_gpu_devices(dev.root) == 2);
  CHECK(visible_gpus({}, 2) == std::vector<std::string>{"0", "1"});
  for (const auto& [list, count] : std::map<std::string, std::size_t>{
           {"", 0}, {"-1", 0}, {"NoDevFiles", 0}, {"3, 1", 2}, {"0,7,1", 1}, {"GPU-a,MIG-b", 2}}) {
    CHECK(visible_gpus({{"CUDA_VISIBLE_DEVICES", list}}, 4).size() == count);
  }
}

TEST_CASE("idle GPUs are found, with the corrected line") {
  Situation situation = on_summit(Starter::kJsrun);
  CHECK(examine(situation).empty());
  situation.local_size = 1;  // jsrun -bpacked:7 -g6 -a1 -c42 -r1
  CHECK(only_finding(situation) == doctest::Contains("local_rank() is always 0"));
  CHECK(only_finding(situation) == doctest::Contains("`jsrun -r1 -a6 -g6 -c42 -bpacked:7`"));
  situation.origin.starter = Starter::kSrun;
  CHECK(only_finding(situation) == doctest::Contains("--ntasks-per-node=6 --gpus-per-node=6"));
  situation.local_size = 6;
  situation.gpus = 1;  // each is shown its own
  CHECK(examine(situation).empty());
}

TEST_CASE("pinning to one core is found only where there are cores to spare") {
  Situation situation = on_summit(Starter::kOpenMpi);
  situation.own_cores = situation.threads = 1;
  CHECK(only_finding(situation) ==
        doctest::Contains("`mpirun --bind-to none` and OMP_NUM_THREADS=7"));
  situation.host_cores = 11;
  CHECK(examine(situation).empty());
  situation.origin.starter = Starter::kSrun;
  CHECK(only_finding(situation) == doctest::Contains("--cpus-per-task (up to 7)"));
}

TEST_CASE("threads far above the cores are found, but not ranks above them") {
  Situation situation = on_summit(Starter::kOpenMpi);
  situation.own_cpus = situation.threads = 168;
  situation.own_cores = 42;
  CHECK(only_finding(situation) ==
        doctest::Contains("1008 compute threads (6 ranks with 168) share 168 CPUs"));
  CHECK(only_finding(situation) == doctest::Contains("OMP_NUM_THREADS=7"));
  situation.threads = 1;
  situation.local_size = 1000;
  CHECK(examine(situation).empty());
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
