// How the members of a group are spread over hosts.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <vector>

namespace roundel::tiered {

/// Immutable.
struct Hosts {
  /// `host_ids` has, for each member, a number that is equal for members on one host.
  explicit Hosts(std::span<const int> host_ids) {
    std::map<int, std::size_t> index_of;
    for (std::size_t group_rank = 0; group_rank < host_ids.size(); ++group_rank) {
      const auto [entry, is_new] = index_of.try_emplace(host_ids[group_rank], members_on.size());
      if (is_new) members_on.emplace_back();
      host_of.push_back(entry->second);
      local_index_of.push_back(members_on[entry->second].size());
      members_on[entry->second].push_back(group_rank);
    }
  }

  /// The fewest members that a host has: every host has one at each local index below this.
  [[nodiscard]] std::size_t fewest_members() const {
    std::size_t fewest = host_of.size();
    for (const auto& members : members_on) fewest = std::min(fewest, members.size());
    return fewest;
  }

  /// The members at `local_index`, on the hosts that have one, in the order of hosts.
  [[nodiscard]] std::vector<std::size_t> members_at(std::size_t local_index) const {
    std::vector<std::size_t> result;
    for (const auto& members : members_on) {
      if (local_index < members.size()) result.push_back(members[local_index]);
    }
    return result;
  }

  std::vector<std::vector<std::size_t>> members_on;  // by host; hosts in order of first member
  std::vector<std::size_t> host_of;                  // by member
  std::vector<std::size_t> local_index_of;           // by member
};

}  // namespace roundel::tiered
