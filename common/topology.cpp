#include "common/topology.hpp"

#include <fmt/format.h>
#include <hwloc.h>

#include <algorithm>
#include <memory>
#include <set>

namespace roundel {
namespace {

constexpr unsigned kNvidia = 0x10de;
constexpr unsigned kDisplayClass = 0x03;  // which leaves out NVSwitches and a card's sound device

Cpus cpus_in(hwloc_const_cpuset_t set) {
  Cpus cpus;
  for (int cpu = hwloc_bitmap_first(set); cpu >= 0; cpu = hwloc_bitmap_next(set, cpu)) {
    cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<Core> list_cores(hwloc_topology_t topology) {
  std::vector<Core> cores;
  hwloc_obj_t core = nullptr;
  while ((core = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_CORE, core)) != nullptr) {
    cores.push_back({hwloc_bitmap_first(core->nodeset), cpus_in(core->cpuset)});
  }
  return cores;
}

std::vector<PciGpu> list_gpus(hwloc_topology_t topology) {
  std::vector<PciGpu> gpus;
  hwloc_obj_t device = nullptr;
  while ((device = hwloc_get_next_pcidev(topology, device)) != nullptr) {
    const auto& pci = device->attr->pcidev;
    if (pci.vendor_id != kNvidia || pci.class_id >> 8 != kDisplayClass) continue;
    hwloc_obj_t local = hwloc_get_non_io_ancestor_obj(topology, device);
    hwloc_obj_t socket = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_PACKAGE, local);
    gpus.push_back(
        {fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func),
         pci.device_id, cpus_in(local->cpuset),
         cpus_in((socket == nullptr ? local : socket)->cpuset)});
  }
  std::ranges::sort(gpus, {}, &PciGpu::bus_id);
  return gpus;
}

}  // namespace

Topology Topology::load(Scope scope) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return {};
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(topology,
                                                                          hwloc_topology_destroy);
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  // hwloc learns all that we need from Linux. Its x86 component would move this thread to each CPU
  // in turn, and its pci component only looks up the devices' names.
  for (const char* component : {"x86", "pci"}) {
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  if (scope == Scope::kCoresAndGpus) {
    hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE,
                                   HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  }
  if (hwloc_topology_load(topology) != 0) return {};
  return {list_cores(topology), list_gpus(topology)};
}

std::vector<Core> Topology::cores_of(const Cpus& cpus) const {
  std::set<int> left(cpus.begin(), cpus.end());
  std::vector<Core> found;
  for (const Core& core : cores) {
    Core part{core.numa_node, {}};
    for (const int cpu : core.cpus) {
      if (left.erase(cpu) == 1) part.cpus.push_back(cpu);
    }
    if (!part.cpus.empty()) found.push_back(std::move(part));
  }
  for (const int cpu : left) found.push_back({0, {cpu}});
  return found;
}

int count_numa_nodes(std::span<const Core> cores) {
  std::set<int> nodes;
  for (const Core& core : cores) nodes.insert(core.numa_node);
  return static_cast<int>(nodes.size());
}

}  // namespace roundel
