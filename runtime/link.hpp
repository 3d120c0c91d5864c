// Chooses and builds the path that a process set's votes and tensors take.
#pragma once

#include "ops/backend.hpp"
#include "ops/channel.hpp"
#include "ops/tiered/hosts.hpp"
#include "runtime/set_ids.hpp"
#include "runtime/site.hpp"

namespace roundel {

/// The threading rules of Channel and Backend apply. Rounds and collectives must take turns.
struct Link {
  std::unique_ptr<Channel> channel;
  std::unique_ptr<Backend> backend;
  /// Messages ring no doorbell, so whoever waits for one has to keep looking.
  bool needs_polling = true;
  std::string_view path;
};

/// Each process set has a message tag for each of these.
enum class Purpose : std::uint8_t { kSegment, kVotes, kLeaderVotes, kData, kRailData, kCount };

constexpr int tag_for(int process_set, Purpose purpose) {
  const int row = is_group(process_set) ? group_id(0, slot_of_group(process_set)) : process_set;
  return row * static_cast<int>(Purpose::kCount) + static_cast<int>(purpose);
}

/// Collective among `ranks`, which are sorted.
Task connect(const Site& site, int process_set, const std::vector<int>& ranks, Link& link);

/// Collective among `ranks`: gives those on each host one segment. If any host cannot have one,
/// `segment` is null on all, and the first rank logs why.
Task share_segment(const Site& site, int process_set, const std::vector<int>& ranks,
                   std::size_t size, std::shared_ptr<shm::Segment>& segment);

}  // namespace roundel
