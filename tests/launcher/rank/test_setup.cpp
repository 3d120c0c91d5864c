// Tests of the cores and threads that a rank gets. tests/launcher/topologies describes some of the
// hosts to hwloc.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <set>

#include "common/text.hpp"
#include "launcher/experiments/worker.hpp"
#include "launcher/rank/setup.hpp"
#include "tests/launcher/support.hpp"
#include "tests/support/file_tree.hpp"

namespace roundel::launcher {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): these tests have one thread
Topology topology_from(const char* variable, const std::string& value) {
  setenv(variable, value.c_str(), 1);
  Topology topology = Topology::load(Topology::Scope::kCoresAndGpus);
  unsetenv(variable);
  return topology;
}
// NOLINTEND(concurrency-mt-unsafe)

/// The even CPUs are on the socket of GPUs 0 to 3, and the odd ones on that of GPUs 4 to 7. CPU
/// n + 16 shares the core of CPU n. There is an NVSwitch too, and another maker's display adapter.
Topology two_sockets() {
  return topology_from("HWLOC_XMLFILE",
                       ROUNDEL_SOURCE_DIR "/tests/launcher/topologies/two_sockets.xml");
}

/// NUMA node n has CPUs 2n and 2n + 1. Pairs of GPUs are on nodes 3, 1, 7 and 5, as in a DGX A100.
Topology four_nodes_a_socket() {
  return topology_from("HWLOC_XMLFILE",
                       ROUNDEL_SOURCE_DIR "/tests/launcher/topologies/four_nodes_a_socket.xml");
}

Resources resources_on(const Topology& host, std::string_view allotted = "") {
  const std::vector<Core> cores =
      allotted.empty() ? host.cores : host.cores_of(parse_ranges(allotted, 99).value_or(Cpus()));
  return {cores, static_cast<int>(cores.size()),      allotted.empty(), {},
          {},    usable_gpus(host.gpus, "/no driver")};
}

RankSetup setup_of(int rank, int ranks, const Resources& resources, std::string_view flags,
                   const Environment& environment = {}) {
  Start start;
  start.gpus = options_from(flags).gpus;
  return plan_rank_setup(start, {.local_rank = rank, .local_size = ranks}, resources, environment);
}

/// Each rank's CPUs.
Words pinned(int ranks, const Resources& resources, std::string_view flags = "",
             const Environment& environment = {}) {
  Words all(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    all[rank] = ranges_text(setup_of(rank, ranks, resources, flags, environment).cpus);
  }
  return all;
}

Words buses_of(const Environment& environment, const std::vector<UsableGpu>& usable) {
  Words buses;
  for (const PciGpu& gpu : locate_visible_gpus(environment, usable)) {
    buses.push_back(gpu.bus_id.substr(5, 2));
  }
  return buses;
}

/// Two NUMA nodes of four cores, where CPU n + 8 is the sibling of CPU n.
Resources eight_cores() {
  Resources resources{{}, 8, true, {}, {}, {}};
  for (int core = 0; core < 8; ++core) resources.cores.push_back({core / 4, {core, core + 8}});
  return resources;
}

RankSetup setup_on_eight_cores(int local_rank, int ranks, const Start& start = {},
                               const Resources& resources = eight_cores(),
                               const Environment& own = {}) {
  return plan_rank_setup(start, {.local_rank = local_rank, .local_size = ranks}, resources, own);
}

std::string threads_of(const RankSetup& setup) { return setup.environment.at("OMP_NUM_THREADS"); }

}  // namespace

TEST_CASE("ranks share whole cores, and their threads match") {
  CHECK(setup_on_eight_cores(1, 2).cpus == Cpus{4, 5, 6, 7, 12, 13, 14, 15});
  CHECK(threads_of(setup_on_eight_cores(1, 2)) == "4");
  for (int ranks = 1; ranks <= 8; ++ranks) {
    std::multiset<int> all;
    for (int local_rank = 0; local_rank < ranks; ++local_rank) {
      const RankSetup setup = setup_on_eight_cores(local_rank, ranks);
      CHECK(std::stoul(threads_of(setup)) <= setup.cpus.size() / 2);
      all.insert(setup.cpus.begin(), setup.cpus.end());
    }
    CHECK(all.size() == 16);
    CHECK(std::set(all.begin(), all.end()).size() == 16);
  }
  CHECK(setup_on_eight_cores(0, 9).cpus.empty());
  CHECK(threads_of(setup_on_eight_cores(0, 9)) == "1");
  CHECK(threads_of(setup_on_eight_cores(0, 2, {}, eight_cores(), {{"OMP_NUM_THREADS", "7"}})) ==
        "7");
}

TEST_CASE("threads keep to a container's quota, a scheduler's share and the user's binding") {
  Resources resources = eight_cores();
  resources.quota = 6;
  CHECK(threads_of(setup_on_eight_cores(0, 2, {}, resources)) == "3");
  Start start;
  start.allotted_cpus = 4;
  CHECK(threads_of(setup_on_eight_cores(0, 2, start)) == "2");
  start = {};
  start.shares_cores = false;
  resources = eight_cores();
  resources.cores.resize(2);
  resources.is_whole_host = false;
  CHECK(setup_on_eight_cores(0, 2, start, resources).cpus.empty());
  CHECK(threads_of(setup_on_eight_cores(0, 2, start, resources)) == "2");
}

TEST_CASE("--gpus counts among the GPUs that are visible") {
  CHECK(select_gpus({0, 2}, {"4", "5", "GPU-ab"}) == "4,GPU-ab");
  CHECK_REFUSED(select_gpus({4}, {"4", "5"}), "has only 2 visible. They are numbered from 0");
}

TEST_CASE("cores are grouped by NUMA node, whatever their numbers") {
  const Topology host =
      topology_from("HWLOC_SYNTHETIC", "pack:2 numa:1 core:2 pu:2(indexes=0,4,2,6,1,5,3,7)");
  const std::vector<Core> cores = host.cores_of({0, 1, 2, 3, 4, 9});
  std::string text;
  for (const Core& core : cores) text += ranges_text(core.cpus) + " ";
  CHECK(text == "0,4 2 1 3 9 ");
  CHECK(count_numa_nodes(cores) == 2);
}

TEST_CASE("ranks get the cores of their GPUs' socket") {
  const Resources host = resources_on(two_sockets());
  CHECK(pinned(4, host, "--gpus 4,5,6,7") ==
        Words{"1,3,17,19", "5,7,21,23", "9,11,25,27", "13,15,29,31"});
  CHECK(setup_of(0, 4, host, "--gpus 4,5,6,7").environment.at("OMP_NUM_THREADS") == "2");
  CHECK(pinned(4, host, "--gpus 7,0,6,1") == Words{"1,3,5,7,17,19,21,23", "0,2,4,6,16,18,20,22",
                                                   "9,11,13,15,25,27,29,31",
                                                   "8,10,12,14,24,26,28,30"});
  CHECK(pinned(4, host, "", {{"CUDA_VISIBLE_DEVICES", "4,5,6,7"}}) ==
        pinned(4, host, "--gpus 4,5,6,7"));
  CHECK(pinned(4, host) == pinned(4, host, "--gpus 0,1,2,3"));
  CHECK(pinned(4, host).front() == "0,2,16,18");
}

TEST_CASE("each rank has cores of its GPU's NUMA node, and the socket's others are not wasted") {
  CHECK(pinned(8, resources_on(four_nodes_a_socket())) ==
        Words{"0,6", "1,7", "2,4", "3,5", "8,14", "9,15", "10,12", "11,13"});
}

TEST_CASE("cores that a scheduler has allotted are all used, the near ones first") {
  const Topology host = four_nodes_a_socket();
  CHECK(pinned(2, resources_on(host, "0-3,14-15"), "--gpus 4,5") == Words{"0-1,14", "2-3,15"});
  CHECK(pinned(2, resources_on(host, "0-3"), "--gpus 4,5") == Words{"0-1", "2-3"});
}

TEST_CASE("ranks that outnumber the GPUs, or have none, share the whole host") {
  const Resources host = resources_on(four_nodes_a_socket());
  for (const char* visible : {"", "0", "MIG-a,MIG-b"}) {
    CHECK(pinned(2, host, "", {{"CUDA_VISIBLE_DEVICES", visible}}) == Words{"0-7", "8-15"});
  }
}

TEST_CASE("a sweep's worker has the cores of all the GPUs of its trials") {
  const Resources host = resources_on(four_nodes_a_socket());
  CHECK(pinned(2, host, "--gpus 4,5,0,1", {{kTrialRanksVariable, "2"}}) == Words{"8-15", "0-7"});
  CHECK(pinned(1, host, "", {{kTrialRanksVariable, "8"}}) == Words{"0-15"});
}

TEST_CASE("any GPUs on any cores give equal shares that do not overlap") {
  Rng rng(5);
  const Topology host = four_nodes_a_socket();
  for (int trial = 0; trial < 300; ++trial) {
    const int first = rng.from(0, 8);
    const int ranks = rng.from(1, 8);
    const Resources resources =
        resources_on(host, trial % 2 == 0 ? "" : fmt::format("{}-{}", first, first + 7));
    std::vector<int> gpus(8);
    std::iota(gpus.begin(), gpus.end(), 0);
    for (int& gpu : gpus) std::swap(gpu, gpus[rng.from(0, 7)]);
    const std::string flags = fmt::format("--gpus {}", fmt::join(gpus, ","));
    std::multiset<int> used;
    std::set<std::size_t> sizes;
    for (int rank = 0; rank < ranks; ++rank) {
      const Cpus cpus = setup_of(rank, ranks, resources, flags).cpus;
      used.insert(cpus.begin(), cpus.end());
      sizes.insert(cpus.size());
    }
    CAPTURE(trial);
    CHECK(*sizes.begin() >= std::max<std::size_t>(*sizes.rbegin() - 1, 1));
    CHECK(std::set(used.begin(), used.end()).size() == used.size());
    CHECK(used.size() >= 8);
  }
}

TEST_CASE("GPUs are numbered as CUDA would, among those that the driver lets a job use") {
  const auto information = [](const char* bus, const char* uuid, int minor) {
    return std::pair(fmt::format("proc/driver/nvidia/gpus/0000:{}:00.0/information", bus),
                     fmt::format("Model: \t\t NVIDIA A100\nGPU UUID: \t {}\nBus Location: \t "
                                 "0000:{}:00.0\nDevice Minor: \t {}",
                                 uuid, bus, minor));
  };
  const test::FileTree root({information("1a", "GPU-aa11", 2),
                             information("3d", "GPU-bb22", 3),
                             information("b2", "GPU-cc33", 0),
                             {"dev/nvidia0", ""},
                             {"dev/nvidia3", ""}});
  std::vector<UsableGpu> usable = usable_gpus(two_sockets().gpus, root.root);
  CHECK(buses_of({}, usable) == Words{"3d", "b2"});
  CHECK(buses_of({{"CUDA_VISIBLE_DEVICES", "1,2,0"}}, usable) == Words{"b2"});
  CHECK(buses_of({{"CUDA_VISIBLE_DEVICES", "GPU-cc,GPU-bb22"}}, usable) == Words{"b2", "3d"});
  CHECK(buses_of({{"CUDA_VISIBLE_DEVICES", "0"}}, {}).empty());
  ++usable[1].pci.model;
  CHECK(buses_of({}, usable).empty());
  CHECK(buses_of({{"CUDA_DEVICE_ORDER", "PCI_BUS_ID"}}, usable) == Words{"3d", "b2"});
}

}  // namespace roundel::launcher
