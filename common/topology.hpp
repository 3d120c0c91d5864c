// This host's cores, NUMA nodes and NVIDIA GPUs, as hwloc finds them.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "common/cpus.hpp"

namespace roundel {

/// A physical core, with its hardware threads. A plain value.
struct Core {
  int numa_node = 0;
  Cpus cpus;
};

/// A GPU on the PCI bus, and the CPUs that are close to it. A plain value.
struct PciGpu {
  std::string bus_id;  // such as "0000:3b:00.0"
  int model = 0;       // its PCI device id
  Cpus local_cpus;     // those of its NUMA node
  Cpus socket_cpus;
};

/// The cores and GPUs of the whole host, whatever part of it this process may use. A plain value.
struct Topology {
  enum class Scope : std::uint8_t { kCores, kCoresAndGpus };

  std::vector<Core> cores;   // those of a socket, and of a NUMA node, are next to each other
  std::vector<PciGpu> gpus;  // in the order of their bus ids

  /// Asks hwloc. Finding the GPUs scans the PCI bus, which is the slow part. HWLOC_XMLFILE and
  /// hwloc's other variables apply.
  static Topology load(Scope scope = Scope::kCores);

  /// Sorts `cpus` into their cores. A CPU that hwloc does not know, as in some sandboxes, counts as
  /// a core of its own.
  [[nodiscard]] std::vector<Core> cores_of(const Cpus& cpus) const;
};

int count_numa_nodes(std::span<const Core> cores);

}  // namespace roundel
