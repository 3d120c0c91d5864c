#include "launcher/system/hardware.hpp"

#include <algorithm>

#include "common/gpus.hpp"
#include "common/text.hpp"
#include "launcher/system/network.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

Words find_gpus(const Environment& environment) {
  int devices = count_gpu_devices();
  // WSL has no device files, and elsewhere the driver may not have made them yet.
  if (devices == 0 && !environment.contains("CUDA_VISIBLE_DEVICES")) {
    const std::string program = find_program("nvidia-smi", value_of(environment, "PATH"));
    const std::string list = program.empty() ? "" : capture({program, "-L"}, environment).output;
    for (const std::string_view line : split(list, '\n'))
      devices += line.starts_with("GPU ") ? 1 : 0;
  }
  return visible_gpus(environment, devices);
}

Hardware hardware_of_this_host(const Environment& environment) {
  const std::vector<Core> cores = Topology::load().cores_of(own_cpus());
  const auto count = static_cast<int>(cores.size());
  return {static_cast<int>(find_gpus(environment).size()), count_numa_nodes(cores),
          std::min(count, cpu_quota().value_or(count))};
}

ThisHost::ThisHost(const Environment& environment) : names_(own_addresses({})) {
  names_.insert(names_.end(), {"localhost", own_host_name()});
  if (environment.contains("SLURMD_NODENAME")) names_.push_back(environment.at("SLURMD_NODENAME"));
}

bool ThisHost::is(std::string_view name) const {
  return std::any_of(names_.begin(), names_.end(),
                     [name](const std::string& own) { return is_same_host(name, own); });
}

}  // namespace roundel::launcher
