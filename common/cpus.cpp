#include "common/cpus.hpp"

#include <sched.h>

#include <array>
#include <fstream>
#include <numeric>
#include <thread>

#include "common/text.hpp"

namespace roundel {
namespace {

constexpr int kMostCpus = 8192;  // as in Linux
using CpuMask = std::array<cpu_set_t, kMostCpus / CPU_SETSIZE>;

std::string first_line_of(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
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
  // When a thread asks for every CPU, the kernel grants those of its cgroup. That works wherever
  // the cgroup's files are mounted.
  Cpus cpus(kMostCpus);
  std::iota(cpus.begin(), cpus.end(), 0);
  std::thread([&cpus] {
    pin_to(cpus);
    cpus = own_cpus();
  }).join();
  return cpus;
}

void pin_to(const Cpus& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  sched_setaffinity(0, sizeof mask, mask.data());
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
