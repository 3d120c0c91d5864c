// Which cores each rank of a host runs on. Pure functions.
#pragma once

#include "common/topology.hpp"

namespace roundel::launcher {

/// Shares `cores` out equally among `ranks`, and gives each rank's, in the order of local ranks.
/// They are all empty if there are more ranks than cores.
///
/// `gpus` has each rank's GPU, or is empty. A rank then gets cores of its GPU's NUMA node first,
/// and of that socket next. If `is_whole_host`, sockets with no rank's GPU are left to other jobs;
/// otherwise `cores` have been set aside for this job, and all of them are used.
std::vector<std::vector<Core>> share_cores(std::vector<Core> cores, std::size_t ranks,
                                           std::span<const PciGpu> gpus, bool is_whole_host);

}  // namespace roundel::launcher
