#include "common/gpus.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "common/text.hpp"

namespace roundel {
namespace {

// Checks permissions only, since opening the device file could take a second to wake the GPU.
bool may_use(const std::filesystem::path& device_file) {
  return access(device_file.c_str(), R_OK | W_OK) == 0;
}

/// Parses the driver's description of a GPU, which has lines such as "Device Minor: 3".
Environment read_information(const std::filesystem::path& file) {
  Environment fields;
  std::ifstream lines(file);
  for (std::string name, value; std::getline(lines, name, ':') && std::getline(lines, value);) {
    fields[name] = trimmed(value);
  }
  return fields;
}

}  // namespace

int count_gpu_devices(const std::filesystem::path& dev) {
  constexpr std::string_view kStem = "nvidia";
  int count = 0;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(dev, unreadable)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kStem) && whole_number(name.substr(kStem.size())) &&
        may_use(entry.path())) {
      ++count;
    }
  }
  return count;
}

std::vector<std::string> visible_gpus(const Environment& environment, int devices) {
  std::vector<std::string> gpus;
  const auto list = environment.find("CUDA_VISIBLE_DEVICES");
  if (list == environment.end()) {
    for (int index = 0; index < devices; ++index) gpus.push_back(std::to_string(index));
    return gpus;
  }
  for (const std::string_view piece : split(list->second, ',')) {
    const std::string_view entry = trimmed(piece);
    const std::optional<int> index = whole_number(entry);
    const bool exists = index ? devices == 0 || *index < devices
                              : entry.starts_with("GPU-") || entry.starts_with("MIG-");
    if (!exists) break;  // CUDA also stops at the first invalid entry
    gpus.emplace_back(entry);
  }
  return gpus;
}

std::vector<UsableGpu> usable_gpus(std::span<const PciGpu> installed,
                                   const std::filesystem::path& root) {
  const std::filesystem::path driver = root / "proc/driver/nvidia/gpus";
  std::error_code unreadable;
  const bool has_driver = exists(driver, unreadable);
  std::vector<UsableGpu> usable;
  for (const PciGpu& gpu : installed) {
    Environment fields = read_information(driver / gpu.bus_id / "information");
    const std::string& minor = fields["Device Minor"];
    if (!has_driver || (!minor.empty() && may_use(root / ("dev/nvidia" + minor)))) {
      usable.push_back({gpu, fields["GPU UUID"]});
    }
  }
  return usable;
}

std::vector<PciGpu> locate_visible_gpus(const Environment& environment,
                                        std::span<const UsableGpu> usable) {
  // By default CUDA puts the fastest first, and equal ones in the order of the bus.
  const bool is_in_bus_order = value_of(environment, "CUDA_DEVICE_ORDER") == "PCI_BUS_ID" ||
                               std::ranges::all_of(usable, [&](const UsableGpu& gpu) {
                                 return gpu.pci.model == usable[0].pci.model;
                               });
  std::vector<PciGpu> located;
  for (const std::string& name : visible_gpus(environment, static_cast<int>(usable.size()))) {
    // The start of a UUID is enough for CUDA.
    auto found = std::ranges::find_if(
        usable, [&](const UsableGpu& gpu) { return gpu.uuid.starts_with(name); });
    if (const auto index = whole_number(name); index && is_in_bus_order && !usable.empty()) {
      found = usable.begin() + *index;
    }
    if (found == usable.end()) return {};
    located.push_back(found->pci);
  }
  return located;
}

}  // namespace roundel
