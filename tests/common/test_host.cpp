// What a process learns of its launcher, its CPU quota and its GPUs.
#include <doctest/doctest.h>

#include "common/cpus.hpp"
#include "common/gpus.hpp"
#include "common/launch_info.hpp"
#include "tests/support/file_tree.hpp"

namespace roundel::test {

TEST_CASE("the innermost launcher is the one that counts") {
  Environment environment{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}};
  CHECK(LaunchInfo::of(environment).launcher_kind == LauncherKind::kNone);  // a batch script
  environment = {{"SLURM_STEP_NUM_TASKS", "9"},
                 {"SLURM_PROCID", "8"},
                 {"PMI_RANK", "8"},
                 {"SLURM_NODEID", "2"},
                 {"SLURM_STEP_TASKS_PER_NODE", "4(x2),1"}};
  CHECK(LaunchInfo::of(environment).launcher_kind == LauncherKind::kSrun);
  CHECK(LaunchInfo::of(environment).local_size == 1);
  environment.insert({{"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_RANK", "3"}});
  CHECK(LaunchInfo::of(environment).rank == 3);
  environment[kLauncherKindVariable] = std::to_string(static_cast<int>(LauncherKind::kSrun));
  CHECK(LaunchInfo::of(environment).rank == 8);
  environment["TORCHELASTIC_RUN_ID"] = "x";
  CHECK(!LaunchInfo::of(environment).offers_mpi());
  CHECK(LaunchInfo::of({{"WORLD_SIZE", "3"}}).size == 1);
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

}  // namespace roundel::test
