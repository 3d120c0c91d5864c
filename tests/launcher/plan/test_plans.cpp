// Tests of the layout of ranks on hosts, and of each MPI launcher's command line.
#include <fmt/format.h>

#include "launcher/plan/command.hpp"
#include "launcher/plan/job_environment.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

using MpiKind = MpiLauncher::Kind;

const Allocation kTwoSlurmNodes{Scheduler::kSlurm, {{"a", 8, {}}, {"b", 8, {}}}};

/// Hosts have as many GPUs as `gpus` says, or none, and two NUMA nodes.
Layout layout_for(std::string_view flags, const Allocation& allocation = {},
                  std::map<std::string, int> gpus = {}) {
  return lay_out(options_from(flags), allocation, [&](const HostShares& hosts) {
    std::vector<Hardware> surveyed;
    for (const HostShare& host : hosts) surveyed.push_back({gpus[host.host], 2});
    return surveyed;
  });
}

std::string placed(const Layout& layout) {
  std::string text;
  for (const HostShare& share : layout.shares)
    text += fmt::format("{}:{} ", share.host, share.ranks);
  return text;
}

Command planned(MpiKind kind, std::string_view flags, const Allocation& allocation = {},
                const Environment& environment = {{"A", "secret"}}) {
  return command_for({{kind, "go", "", "pmix"},
                      options_from(flags),
                      allocation,
                      layout_for(flags, allocation).shares,
                      environment,
                      {"task"},
                      "FILE"});
}

std::string line_of(const Command& command) { return join_shell_words(command.arguments); }

}  // namespace

TEST_CASE("with no count, each GPU gets a rank, or else each NUMA node") {
  CHECK(placed(layout_for("", {}, {{"localhost", 3}})) == "localhost:3 ");
  CHECK(placed(layout_for("", kTwoSlurmNodes, {{"a", 4}, {"b", 2}})) == "a:4 b:2 ");
  CHECK(placed(layout_for("", kTwoSlurmNodes, {{"b", 2}})) == "b:2 ");
  CHECK(placed(layout_for("", {Scheduler::kSlurm, {{"a", 8, 3}}}, {{"a", 1}})) == "a:3 ");
  CHECK(placed(layout_for("-H a:1,b", {}, {{"a", 4}, {"b", 4}})) == "a:1 b:4 ");
  CHECK(placed(layout_for("--gpus 0,2", kTwoSlurmNodes, {{"a", 4}})) == "a:2 b:2 ");
  CHECK(placed(layout_for("-H a,b:1 --slots-per-host 3")) == "a:3 b:1 ");
  CHECK(layout_for("", kTwoSlurmNodes).note ==
        "4 ranks on 2 hosts: one for each NUMA node, since no GPU is visible; use -np to choose "
        "the number");
  CHECK(layout_for("-np 2").note.empty());
}

TEST_CASE("a count fills the slots in order, and is spread over hosts that have none") {
  CHECK(placed(layout_for("-np 5 -H a:4,b:4,c:4")) == "a:4 b:1 ");
  CHECK(placed(layout_for("-np 5 -H a,b,c")) == "a:2 b:2 c:1 ");
  CHECK(placed(layout_for("-np 1", kTwoSlurmNodes)) == "a:1 ");
  CHECK(placed(layout_for("-np 4", {Scheduler::kLsf, {{"a", 1, {}}, {"b", 3, {}}}})) == "a:1 b:3 ");
  const Allocation lopsided{Scheduler::kSlurm, {{"a", 24, 4}, {"b", 8, 4}, {"c", 64, 0}}};
  CHECK(placed(layout_for("-np 8", lopsided)) == "a:4 b:4 ");
  CHECK_REFUSED(layout_for("-np 5 -H a:2,b:2"), "-np is 5, but the hosts have 4 slots in all");
  CHECK_REFUSED(layout_for("-np 5000"), "the limit is 4096");
  CHECK_REFUSED(layout_for("-H n[1-300]:4000"), "the limit is 1000000 ranks");
}

TEST_CASE("any count is placed in full, with each host within one rank of its fair share") {
  Rng rng(7);
  for (int trial = 0; trial < 100; ++trial) {
    Allocation allocation{Scheduler::kLsf, {}};
    double cpus = 0;
    for (int left = rng.from(1, 9); left > 0; --left) {
      allocation.nodes.push_back({std::to_string(left), rng.from(1, 64), {}});
      cpus += allocation.nodes.back().slots;
    }
    const int ranks = rng.from(1, 200);
    const HostShares shares = layout_for(fmt::format("-np {}", ranks), allocation).shares;
    CHECK(count_ranks(shares) == ranks);
    for (const HostShare& share : shares) {
      CHECK(std::abs(share.ranks - ranks * share.allotted_cpus / cpus) < 1);
    }
  }
}

TEST_CASE("each mpirun is known by its version") {
  const auto check = [](const char* output, MpiKind kind, const char* version) {
    CHECK(recognise_mpirun("m", output).kind == kind);
    CHECK(recognise_mpirun("m", output).version == version);
  };
  check("mpirun (Open MPI) 4.1.4\n\nReport bugs", MpiKind::kOpenMpi4, "Open MPI 4.1.4");
  check("mpiexec (OpenRTE) 4.0.3\n", MpiKind::kOpenMpi4, "Open MPI 4.0.3");
  check("mpirun (Open MPI) 5.0.11\n", MpiKind::kOpenMpi5, "Open MPI 5.0.11");
  check("mpirun (IBM Spectrum MPI) 10.4.0.03rtm0\n", MpiKind::kSpectrum,
        "Spectrum MPI 10.4.0.03rtm0");
  check("HYDRA build details:\n    Version:    4.0.2\n", MpiKind::kMpich, "MPICH 4.0.2");
  check("Intel(R) MPI Library for Linux* OS, Version 2021.9 Build", MpiKind::kIntel,
        "Intel MPI 2021.9");
  CHECK_THROWS_AS(recognise_mpirun("m", "mpiexec version 1.2.4"), LaunchError);
}

TEST_CASE("the commands for Open MPI and Spectrum MPI") {
  const char* flags =
      "-H a:2,b.org:1 -p 22 --network-interface ib0 --tcp --mpi-args='-x \"B=c d\"'";
  const std::string start =
      "go --allow-run-as-root -np 3 -H a:2,b.org:1 --bind-to none --map-by slot ";
  const std::string four =
      "--mca plm_rsh_args '-p 22' --mca orte_keep_fqdn_hostnames 1 --mca btl_tcp_if_include ib0 "
      "--mca oob_tcp_if_include ib0 ";
  const std::string end = "-x A -x 'B=c d' task";
  CHECK(line_of(planned(MpiKind::kOpenMpi4, flags)) == start + four + end);
  CHECK(line_of(planned(MpiKind::kSpectrum, flags)) == start + four + "-tcp " + end);
  CHECK(line_of(planned(MpiKind::kOpenMpi5, flags)) ==
        start +
            "--prtemca plm_ssh_args '-p 22' --prtemca prte_keep_fqdn_hostnames 1 "
            "--mca btl_tcp_if_include ib0 --prtemca prte_if_include ib0 " +
            end);
  const Environment local{
      {"BASH_FUNC_f%%", ""}, {"CUDA_VISIBLE_DEVICES", "1"}, {"a*", ""}, {"Z", ""}};
  CHECK(line_of(planned(MpiKind::kOpenMpi4, "-np 2 --binding-args='--bind-to core'", kTwoSlurmNodes,
                        local)) ==
        "go --allow-run-as-root -np 2 -H a:1,b:1 --oversubscribe --bind-to core -x Z task");
  const Command reversed = planned(MpiKind::kOpenMpi5, "-H b:2,a:1", kTwoSlurmNodes);
  CHECK(line_of(reversed).ends_with(
      "--hostfile FILE --oversubscribe --bind-to none --map-by seq -x A task"));
  CHECK(reversed.file == "b\nb\na\n");
  const Command large = planned(MpiKind::kOpenMpi4, "-H n[1-5000]:2");
  CHECK(line_of(large) ==
        "go --allow-run-as-root -np 10000 --hostfile FILE --bind-to none --map-by slot "
        "--mca plm_rsh_no_tree_spawn 1 -x A task");
  CHECK(large.file.ends_with("n4999 slots=2\nn5000 slots=2\n"));
}

TEST_CASE("the commands for Hydra") {
  CHECK(line_of(planned(MpiKind::kMpich, "-H a:2,b:2")) ==
        "go -hosts a,b -ppn 2 -bind-to none -genvlist A -np 4 task");
  const Command intel = planned(MpiKind::kIntel, "-H a:2,b:1 -i key");
  CHECK(line_of(intel) ==
        "go -machinefile FILE -bootstrap ssh -bootstrap-exec-args '-i key' -genvlist A -np 3 task");
  CHECK(intel.file == "a:2\nb:1\n");
  CHECK(intel.set.at("I_MPI_PIN") == "0");
}

TEST_CASE("the commands for srun") {
  const std::string end =
      "--cpu-bind=none --kill-on-bad-exit=1 --wait=0 --export=ALL --input=0 task";
  const Command even = planned(MpiKind::kSrun, "-np 4", kTwoSlurmNodes,
                               {{"SLURM_GPUS_PER_TASK", "1"}, {"SLURM_CPUS_PER_TASK", "8"}});
  CHECK(line_of(even) ==
        "go --mpi=pmix --ntasks=4 --nodes=2 --ntasks-per-node=2 "
        "--distribution=block " +
            end);
  CHECK(even.unset == Words{"SLURM_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK"});
  const Command uneven = planned(MpiKind::kSrun, "-H b:9,a:1", kTwoSlurmNodes);
  CHECK(line_of(uneven) ==
        "go --mpi=pmix --ntasks=10 --distribution=arbitrary --nodelist=FILE --overcommit " + end);
  CHECK(uneven.file == "b\nb\nb\nb\nb\nb\nb\nb\nb\na\n");
}

TEST_CASE("srun never gets --nodes with an arbitrary distribution, which Slurm 23.11.4 refuses") {
  for (const char* flags : {"-np 3", "-np 8 -H a:8", "-np 18", "-H b:1,a:1"}) {
    const std::string line = line_of(planned(MpiKind::kSrun, flags, kTwoSlurmNodes));
    CAPTURE(line);
    CHECK(line.find("--distribution=arbitrary") != std::string::npos);
    CHECK(line.find("--nodes") == std::string::npos);
  }
}

TEST_CASE("under Slurm an mpirun's daemons are not held to what the job gives one task") {
  const Environment job{{"A", ""}, {"SLURM_GPUS_PER_TASK", "1"}, {"SLURM_TRES_PER_TASK", "cpu=8"}};
  for (const MpiKind kind : {MpiKind::kOpenMpi4, MpiKind::kOpenMpi5, MpiKind::kIntel}) {
    const Command command = planned(kind, "-np 4", kTwoSlurmNodes, job);
    CHECK(command.unset == Words{"SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK"});
    CHECK(line_of(command).find("SLURM_") == std::string::npos);
  }
}

TEST_CASE("a heterogeneous job is refused, unless the hosts of its first component are named") {
  const Allocation job = Allocation::read({{"SLURM_HET_SIZE", "2"},
                                           {"SLURM_JOB_NODELIST_HET_GROUP_0", "a[1-2]"},
                                           {"SLURM_JOB_NODELIST_HET_GROUP_1", "b"}},
                                          false);
  for (const char* flags : {"", "-np 2", "-H a1,b"}) {
    CHECK_REFUSED(layout_for(flags, job), "heterogeneous Slurm job of 2 components");
  }
  CHECK(placed(layout_for("-np 2 -H a[1-2]", job)) == "a1:1 a2:1 ");
}

TEST_CASE("the commands for jsrun") {
  const Allocation summit = Allocation::read({{"LSB_MCPU_HOSTS", "batch1 1 a 42 b 42"}}, true);
  CHECK(line_of(planned(MpiKind::kJsrun, "-np 12 --mpi-args=-gpu", summit)) ==
        "go -n 2 -r 1 -a 6 -c ALL_CPUS -g ALL_GPUS -b rs --smpiargs=-gpu task");
  const Command uneven = planned(MpiKind::kJsrun, "-np 3", summit);
  CHECK(line_of(uneven) == "go --erf_input FILE task");
  CHECK(uneven.file ==
        "overlapping_rs: allow\ncpu_index_using: logical\n"
        "oversubscribe_cpu: allow\noversubscribe_gpu: allow\noversubscribe_mem: allow\n"
        "rank: 0: { hostname: a; cpu: * ; gpu: * ; mem: * }\n"
        "rank: 1: { hostname: a; cpu: * ; gpu: * ; mem: * }\n"
        "rank: 2: { hostname: b; cpu: * ; gpu: * ; mem: * }\n");
}

TEST_CASE("a job starts from a batch script or a job step's shell, but not from a rank") {
  CHECK(job_environment({{"SLURM_STEP_NUM_TASKS", "1"}, {"PMIX_RANK", "0"}}, {}) ==
        Environment{{"SLURM_STEP_NUM_TASKS", "1"}});
  CHECK_NOTHROW(job_environment({{"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_PTY_PORT", "1"}}, {}));
  CHECK_REFUSED(job_environment({{"SLURM_STEP_NUM_TASKS", "4"}}, {}), "already a task of srun");
  CHECK_REFUSED(job_environment({{"OMPI_COMM_WORLD_SIZE", "1"}}, {}), "already a task of Open MPI");
  Environment pbs{{"PBS_NODEFILE", "f"}, {"NCPUS", "64"}, {"OMP_NUM_THREADS", "64"}};
  CHECK(!job_environment(pbs, {}).contains("OMP_NUM_THREADS"));
  pbs["OMP_NUM_THREADS"] = "3";
  CHECK(job_environment(pbs, {}) == pbs);
}

}  // namespace roundel::launcher
