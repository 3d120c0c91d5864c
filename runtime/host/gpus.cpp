#include "runtime/host/gpus.hpp"

#include <unistd.h>

#include "runtime/host/text.hpp"

namespace roundel {

int count_gpu_devices(const std::filesystem::path& dev) {
  constexpr std::string_view kStem = "nvidia";
  int count = 0;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(dev, unreadable)) {
    const std::string name = entry.path().filename();
    // Opening one could take a second to wake the GPU.
    if (name.starts_with(kStem) && whole_number(name.substr(kStem.size())) &&
        access(entry.path().c_str(), R_OK | W_OK) == 0) {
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
    if (!exists) break;  // as CUDA does
    gpus.emplace_back(entry);
  }
  return gpus;
}

}  // namespace roundel
