// Tests of reading a batch job's hosts from the variables of Slurm, LSF and PBS.
#include <fmt/format.h>

#include "launcher/input/allocation.hpp"
#include "launcher/job/protocol.hpp"
#include "launcher/system/scratch_file.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

std::vector<Node> nodes_in(const Environment& environment, bool has_jsrun = false) {
  return Allocation::read(environment, has_jsrun).nodes;
}

}  // namespace

TEST_CASE("Slurm's variables give the nodes, their CPUs and sometimes their GPUs") {
  Environment job{{"SLURM_JOB_NODELIST", "n[09-10],big"}, {"SLURM_JOB_CPUS_PER_NODE", "8(x2),32"}};
  CHECK(Allocation::read(job, false).scheduler == Scheduler::kSlurm);
  CHECK(nodes_in(job) == std::vector<Node>{{"n09", 8, {}}, {"n10", 8, {}}, {"big", 32, {}}});
  job.insert({{"SLURM_GPUS_PER_TASK", "2"}, {"SLURM_TASKS_PER_NODE", "1,2(x2)"}});
  CHECK(nodes_in(job) == std::vector<Node>{{"n09", 8, 2}, {"n10", 8, 4}, {"big", 32, 4}});
  job.erase("SLURM_GPUS_PER_TASK");
  for (const char* tres : {"gres/gpu=2", "cpu=8,gres/gpu:2", "gres/gpu:a100=2,gres/gpumem=9"}) {
    job["SLURM_TRES_PER_TASK"] = tres;
    CHECK(nodes_in(job)[1].gpus == 4);
  }
  job["SLURM_TRES_PER_TASK"] = "cpu=8";
  CHECK(!nodes_in(job)[1].gpus);
  job["SLURM_GPUS_PER_NODE"] = "a100:2,v100:1";
  CHECK(nodes_in(job)[0].gpus == 3);

  job["SLURM_JOB_CPUS_PER_NODE"] = "8(x2";
  CHECK_REFUSED(nodes_in(job), "SLURM_JOB_CPUS_PER_NODE: '8(x2'");
  job["SLURM_JOB_CPUS_PER_NODE"] = "1(x2000000000)";
  CHECK_REFUSED(nodes_in(job), "SLURM_JOB_CPUS_PER_NODE");
  job["SLURM_JOB_NODELIST"] = "n[1-2000000]";
  CHECK_REFUSED(nodes_in(job), "SLURM_JOB_NODELIST: 'n[1-2000000]' goes past the limit");
  CHECK(Allocation::read({{"SLURM_JOB_NODELIST", ""}}, false).scheduler == Scheduler::kNone);
}

TEST_CASE("LSF's launch node is dropped only where there is a jsrun") {
  const Environment summit{{"LSB_MCPU_HOSTS", "batch3 1 h41n01 42 h41n02 42 "}};
  CHECK(nodes_in(summit, true) == std::vector<Node>{{"h41n01", 42, {}}, {"h41n02", 42, {}}});
  CHECK(nodes_in(summit, false).size() == 3);
  CHECK(nodes_in({{"LSB_MCPU_HOSTS", "a 4 b 4"}}, true).size() == 2);
  CHECK(nodes_in({{"LSB_MCPU_HOSTS", "a 1"}}, true).size() == 1);
  CHECK_REFUSED(nodes_in({{"LSB_MCPU_HOSTS", "a 4 b"}}), "LSB_MCPU_HOSTS: 'b' is not followed");
  CHECK_REFUSED(nodes_in({{"LSB_HOSTS", "a -x"}}), "LSB_HOSTS: '-x' is not a host name");
  CHECK_REFUSED(nodes_in({{"PBS_NODEFILE", "/nowhere"}}), "PBS_NODEFILE: cannot read");
}

TEST_CASE("every scheduler's way of writing an allocation gives that allocation") {
  Rng rng(4);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Node> expected;
    std::string names, counts, pairs, repeats, lines;
    for (int runs = rng.from(1, 4); runs > 0; --runs) {
      const int length = rng.from(1, 3);
      const int slots = rng.from(1, 6);
      const char* comma = names.empty() ? "" : ",";
      names += fmt::format("{}r{}n[1-{}]", comma, runs, length);
      counts += fmt::format(fmt::runtime(length == 1 ? "{}{}" : "{}{}(x{})"), comma, slots, length);
      for (int index = 1; index <= length; ++index) {
        const std::string name = fmt::format("r{}n{}", runs, index);
        expected.push_back({name, slots, {}});
        pairs += fmt::format("{} {} ", name, slots);
        for (int slot = 0; slot < slots; ++slot) {
          repeats += name + " ";
          lines += name + "\n";
        }
      }
    }
    const std::string path = std::filesystem::temp_directory_path() / random_token();
    const ScratchFile file(path, lines);
    CHECK(nodes_in({{"SLURM_JOB_NODELIST", names}, {"SLURM_JOB_CPUS_PER_NODE", counts}}) ==
          expected);
    CHECK(nodes_in({{"LSB_MCPU_HOSTS", pairs}}) == expected);
    CHECK(nodes_in({{"LSB_HOSTS", repeats}}) == expected);
    CHECK(nodes_in({{"LSB_DJOB_HOSTFILE", path}}) == expected);
    CHECK(nodes_in({{"PBS_NODEFILE", path}}) == expected);
  }
}

}  // namespace roundel::launcher
