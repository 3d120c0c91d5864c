// The hosts that a scheduler has given this batch job.
#pragma once

#include <cstdint>

#include "common/environment.hpp"
#include "launcher/input/hosts.hpp"

namespace roundel::launcher {

/// The batch scheduler that made the allocation.
enum class Scheduler : std::uint8_t { kNone, kSlurm, kLsf, kPbs };

/// One host of an allocation. A plain value.
struct Node {
  std::string name;
  int slots = 1;            // CPUs under Slurm and LSF, and lines of the node file under PBS
  std::optional<int> gpus;  // if the scheduler says

  bool operator==(const Node&) const = default;
};

/// The scheduler that this process runs under, if any, and the batch job's hosts. A plain value.
struct Allocation {
  Scheduler scheduler = Scheduler::kNone;
  std::vector<Node> nodes;
  bool has_gpu_total = false;  // the job has Slurm's --gpus, a total that may be spread unevenly
  int components = 1;          // of a heterogeneous Slurm job; `nodes` are those of the first

  /// Whether every one of `hosts` is in the allocation.
  [[nodiscard]] bool holds(const Hosts& hosts) const;

  /// Reads the scheduler's variables, and the files that they name. Where there is a jsrun, LSF's
  /// launch node is left out. Throws BadInput, naming the variable.
  static Allocation read(const Environment& environment, bool has_jsrun);
};

}  // namespace roundel::launcher
