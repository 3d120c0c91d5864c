#include "launcher/rank/pinning.hpp"

#include <algorithm>

namespace roundel::launcher {
namespace {

bool is_among(const Core& core, const Cpus& cpus) {
  return std::ranges::binary_search(cpus, core.cpus.front());
}

std::vector<Core> on_sockets_of(std::span<const PciGpu> gpus, std::vector<Core> cores) {
  std::erase_if(cores, [gpus](const Core& core) {
    return std::ranges::none_of(gpus,
                                [&](const PciGpu& gpu) { return is_among(core, gpu.socket_cpus); });
  });
  return cores;
}

}  // namespace

std::vector<std::vector<Core>> share_cores(std::vector<Core> cores, std::size_t ranks,
                                           std::span<const PciGpu> gpus, bool is_whole_host) {
  std::vector<std::vector<Core>> shares(ranks);
  if (ranks > cores.size()) return shares;
  if (std::vector<Core> near = on_sockets_of(gpus, cores); is_whole_host && near.size() >= ranks) {
    cores = std::move(near);
  }
  const std::size_t total = cores.size();
  const auto lack = [&](std::size_t rank) {
    return (rank + 1) * total / ranks - rank * total / ranks - shares[rank].size();
  };
  // Moves the first `count` of the cores that are still free to the rank.
  const auto give = [&](std::size_t rank, std::size_t count) {
    const auto end = cores.begin() + static_cast<std::ptrdiff_t>(count);
    shares[rank].insert(shares[rank].end(), cores.begin(), end);
    cores.erase(cores.begin(), end);
  };

  for (Cpus PciGpu::*const nearby : {&PciGpu::local_cpus, &PciGpu::socket_cpus}) {
    for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
      if (lack(rank) == 0) continue;
      const Cpus& wanted = gpus[rank].*nearby;
      const auto far = std::stable_partition(
          cores.begin(), cores.end(), [&](const Core& core) { return is_among(core, wanted); });
      // The later ranks whose GPUs are in the same place get as much of it as this one.
      std::size_t rivals = 0;
      for (std::size_t other = rank; other < ranks; ++other) {
        rivals += gpus[other].*nearby == wanted && lack(other) > 0 ? 1 : 0;
      }
      const auto available = static_cast<std::size_t>(far - cores.begin());
      give(rank, std::min(lack(rank), (available + rivals - 1) / rivals));
    }
  }
  for (std::size_t rank = 0; rank < ranks; ++rank) give(rank, lack(rank));
  return shares;
}

}  // namespace roundel::launcher
