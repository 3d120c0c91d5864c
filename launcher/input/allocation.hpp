// The hosts that a scheduler has given this batch job.
#pragma once

#include <cstdint>

#include "common/environment.hpp"
#include "launcher/input/hosts.hpp"

namespace roundel::launcher {

enum class Scheduler : std::uint8_t { kNone, kSlurm, kLsf, kPbs };

/// A plain value.
struct Node {
  std::string name;
  int slots = 1;            // CPUs under Slurm and LSF, and lines of the node file under PBS
  std::optional<int> gpus;  // if the scheduler says

  bool operator==(const Node&) const = default;
};

/// A plain value.
struct Allocation {
  Scheduler scheduler = Scheduler::kNone;
  std::vector<Node> nodes;
  bool has_gpu_total = false;  // Slurm's --gpus, which it spreads as it likes
  int components = 1;          // of a heterogeneous Slurm job; `nodes` are those of the first

  /// Whether each of these is one of `nodes`.
  [[nodiscard]] bool holds(const Hosts& hosts) const;

  /// Reads the files that the variables name. Where there is a jsrun, LSF's launch node is left
  /// out. Throws BadInput, naming the variable.
  static Allocation read(const Environment& environment, bool has_jsrun);
};

}  // namespace roundel::launcher
