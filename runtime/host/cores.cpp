#include "runtime/host/cores.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <numeric>
#include <set>
#include <thread>

#include "runtime/host/text.hpp"

namespace roundel {
namespace {

constexpr int kMostCpus = 8192;  // as in Linux
using CpuMask = std::array<cpu_set_t, kMostCpus / CPU_SETSIZE>;

std::string first_line_of(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

std::vector<int> numbers_in_file(const std::filesystem::path& path) {
  return parse_ranges(first_line_of(path), kMostCpus).value_or(std::vector<int>());
}

}  // namespace

Cpus own_cpus() {
  CpuMask mask{};
  sched_getaffinity(0, sizeof mask, mask.data());
  Cpus cpus;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

Cpus permitted_cpus() {
  // Asked for every CPU, the kernel grants those of the cgroup, wherever that is mounted.
  Cpus cpus(kMostCpus);
  std::iota(cpus.begin(), cpus.end(), 0);
  std::thread([&cpus] {
    pin_to(cpus);
    cpus = own_cpus();
  }).join();
  return cpus;
}

Cpus online_cpus() {
  Cpus cpus = numbers_in_file("/sys/devices/system/cpu/online");
  return cpus.empty() ? permitted_cpus() : cpus;
}

void pin_to(const Cpus& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  sched_setaffinity(0, sizeof mask, mask.data());
}

std::vector<Core> cores_of(const Cpus& cpus, const std::filesystem::path& sys) {
  const std::filesystem::path system = sys / "devices/system";
  std::map<int, int> node_of;
  for (const int node : numbers_in_file(system / "node/online")) {
    for (const int cpu : numbers_in_file(system / fmt::format("node/node{}/cpulist", node))) {
      node_of[cpu] = node;
    }
  }
  std::map<std::pair<int, int>, Cpus> by_node_and_first_sibling;
  for (const int cpu : cpus) {
    const Cpus siblings =
        numbers_in_file(system / fmt::format("cpu/cpu{}/topology/thread_siblings_list", cpu));
    by_node_and_first_sibling[{node_of[cpu], siblings.empty() ? cpu : siblings[0]}].push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(by_node_and_first_sibling.size());
  for (auto& [key, own] : by_node_and_first_sibling) cores.push_back({key.first, std::move(own)});
  return cores;
}

int count_numa_nodes(std::span<const Core> cores) {
  std::set<int> nodes;
  for (const Core& core : cores) nodes.insert(core.numa_node);
  return static_cast<int>(nodes.size());
}

std::optional<int> cpu_quota(const std::filesystem::path& sys) {
  const std::filesystem::path cgroup = sys / "fs/cgroup";
  std::string limit = first_line_of(cgroup / "cpu.max");
  if (limit.empty()) {
    limit = first_line_of(cgroup / "cpu/cpu.cfs_quota_us") + " " +
            first_line_of(cgroup / "cpu/cpu.cfs_period_us");
  }
  const std::vector<std::string_view> words = words_of(limit);
  if (words.size() != 2) return {};
  const int quota = whole_number(words[0]).value_or(0);
  const int period = whole_number(words[1]).value_or(0);
  if (quota == 0 || period == 0) return {};
  return (quota - 1) / period + 1;
}

}  // namespace roundel
