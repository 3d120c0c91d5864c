#include "runtime/base/placement.hpp"

#include "ops/tiered/hosts.hpp"

namespace roundel {

Placement Placement::of(int rank, std::span<const int> hosts) {
  const tiered::Hosts layout(hosts);
  const auto me = static_cast<std::size_t>(rank);
  const std::size_t local_rank = layout.local_index_of[me];
  const std::vector<std::size_t> across = layout.members_at(local_rank);
  const auto lower =
      std::count_if(across.begin(), across.end(), [me](std::size_t other) { return other < me; });
  return {.rank = rank,
          .size = static_cast<int>(hosts.size()),
          .local_rank = static_cast<int>(local_rank),
          .local_size = static_cast<int>(layout.members_on[layout.host_of[me]].size()),
          .cross_rank = static_cast<int>(lower),
          .cross_size = static_cast<int>(across.size()),
          .is_homogeneous = layout.most_members() * layout.members_on.size() == hosts.size()};
}

}  // namespace roundel
