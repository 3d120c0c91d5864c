// How the ranks of a group are spread over hosts.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <vector>

namespace roundel::tiered {

/// Where one rank stands among the hosts of its group. A plain value.
struct Place {
  std::size_t hosts = 1;
  std::size_t host = 0;
  std::size_t ranks = 1;  // in the whole group
  std::size_t largest_host = 1;
  std::size_t local_size = 1;
  std::size_t local_index = 0;
};

/// A map between group ranks and hosts. A rank's *local index* is its position among the group's
/// ranks on its host. Immutable.
struct Hosts {
  /// `host_ids` has a number for each group rank, which is equal for ranks on the same host.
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

  /// The most ranks that any host has.
  [[nodiscard]] std::size_t most_members() const {
    std::size_t most = 0;
    for (const auto& members : members_on) most = std::max(most, members.size());
    return most;
  }

  [[nodiscard]] Place place_of(std::size_t group_rank) const {
    const std::size_t host = host_of[group_rank];
    return {members_on.size(),       host,
            host_of.size(),          most_members(),
            members_on[host].size(), local_index_of[group_rank]};
  }

  /// The group ranks at `local_index`, on the hosts that have one, in the order of hosts.
  [[nodiscard]] std::vector<std::size_t> members_at(std::size_t local_index) const {
    std::vector<std::size_t> result;
    for (const auto& members : members_on) {
      if (local_index < members.size()) result.push_back(members[local_index]);
    }
    return result;
  }

  /// The group ranks of a *rail*, one on each host. There are most_members() rails, which each host
  /// deals out to its ranks in turn. Those on rail 0 are their hosts' *leaders*.
  [[nodiscard]] std::vector<std::size_t> rail(std::size_t index) const {
    std::vector<std::size_t> result;
    result.reserve(members_on.size());
    for (const auto& members : members_on) result.push_back(members[index % members.size()]);
    return result;
  }

  std::vector<std::vector<std::size_t>> members_on;  // by host, in order of lowest group rank
  std::vector<std::size_t> host_of;                  // by group rank
  std::vector<std::size_t> local_index_of;           // by group rank
};

}  // namespace roundel::tiered
