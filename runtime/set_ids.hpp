// The numbers of process sets, which every rank registers, and of groups, which only their members
// know of.
#pragma once

#include <fmt/format.h>

#include <string>

namespace roundel {

/// Together these keep every message tag within the 32767 that MPI guarantees.
inline constexpr int kMaxProcessSets = 4096;
inline constexpr int kGroupSlots = 2048;

/// Groups with no member in common may have one slot, so the first rank tells them apart.
constexpr int group_id(int first_rank, int slot) {
  return kMaxProcessSets + first_rank * kGroupSlots + slot;
}

constexpr bool is_group(int id) { return id >= kMaxProcessSets; }

constexpr int slot_of_group(int id) { return (id - kMaxProcessSets) % kGroupSlots; }

/// The lane in which the members of a new group agree on its slot.
constexpr bool is_meeting(int id) { return is_group(id) && slot_of_group(id) == 0; }

inline std::string name_of_set(int id) {
  if (!is_group(id)) return fmt::format("process set {}", id);
  return fmt::format("rank {}'s group {}", (id - kMaxProcessSets) / kGroupSlots, slot_of_group(id));
}

}  // namespace roundel
