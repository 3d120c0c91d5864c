// The ids of process sets and process groups, and the MPI message tags that follow from them.
//
// Every rank registers a process set, so its id is simply a number below kMaxProcessSets. A process
// group of torch.distributed is known only to its members, who agree on a tag index that none of
// them is using. A *pair* is the set of two ranks that Roundel makes for the GPU tensors that they
// send each other, and has a negative id.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>

namespace roundel {

/// Together these keep every message tag within the 32767 that MPI guarantees.
inline constexpr int kMaxProcessSets = 4096;
inline constexpr int kProcessGroupTags = 2048;

/// The id of a process group. Groups with no member in common may have the same tag index, so the
/// id also has the group's first rank.
constexpr int process_group_id(int first_rank, int tag_index) {
  return kMaxProcessSets + first_rank * kProcessGroupTags + tag_index;
}

constexpr bool is_process_group(int id) { return id >= kMaxProcessSets; }

constexpr int tag_index_of(int id) { return (id - kMaxProcessSets) % kProcessGroupTags; }

/// Whether this is the temporary group, with tag index 0, in which the members of a new process
/// group agree on its tag index.
constexpr bool is_rendezvous(int id) { return is_process_group(id) && tag_index_of(id) == 0; }

/// No two pairs of up to 65535 ranks have the same id.
constexpr int pair_id(int lower, int higher) {
  return static_cast<int>(-2 - std::int64_t{higher} * (higher - 1) / 2 - lower);
}

inline std::string name_of_set(int id) {
  if (id < 0) return "a pair of ranks";
  if (!is_process_group(id)) return fmt::format("process set {}", id);
  return fmt::format("process group {} (first rank {})", tag_index_of(id),
                     (id - kMaxProcessSets) / kProcessGroupTags);
}

/// The kinds of traffic in a process set. Each has a message tag of its own.
enum class TagPurpose : std::uint8_t {
  kSegment,
  kControl,
  kLeaderControl,
  kData,
  kRailData,
  kCount
};

constexpr int tag_for(int process_set, TagPurpose purpose) {
  int row = process_set;
  if (is_process_group(process_set)) row = process_group_id(0, tag_index_of(process_set));
  if (process_set < 0) row = kMaxProcessSets + kProcessGroupTags;  // no two pairs share a link
  return row * static_cast<int>(TagPurpose::kCount) + static_cast<int>(purpose);
}

}  // namespace roundel
