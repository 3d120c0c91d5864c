#include "runtime/reducer/plan.hpp"

#include <algorithm>
#include <numeric>

#include "ops/byte_list.hpp"

namespace roundel::reducer {
namespace {

/// The groups of `tensors` tensors, as lists, none of them empty.
std::vector<Indices> lists_of(const Groups& groups, std::size_t tensors) {
  std::vector<Indices> lists = groups.lists;
  for (std::size_t run = 0, first = 0; run < std::min(groups.count, tensors); ++run) {
    Indices& list = lists.emplace_back(share_of(tensors, groups.count, run));
    std::iota(list.begin(), list.end(), first);
    first += list.size();
  }
  std::erase_if(lists, [](const Indices& list) { return list.empty(); });
  return lists;
}

/// The same groups, with each index replaced by its position in `kept`, which is sorted.
Groups restricted(const Groups& groups, const Indices& kept) {
  Groups result{groups.count};
  for (const Indices& list : groups.lists) {
    Indices& positions = result.lists.emplace_back();
    for (const std::size_t index : list) {
      const auto found = std::lower_bound(kept.begin(), kept.end(), index);
      if (found == kept.end() || *found != index) continue;
      positions.push_back(static_cast<std::size_t>(found - kept.begin()));
    }
  }
  return result;
}

}  // namespace

std::vector<Indices> cut_into_buckets(std::span<const std::size_t> sizes, std::size_t limit,
                                      const Groups& groups) {
  std::vector<Indices> buckets = lists_of(groups, sizes.size());
  std::vector<bool> is_taken(sizes.size());
  for (const Indices& bucket : buckets) {
    for (const std::size_t index : bucket) is_taken.at(index) = true;
  }
  std::size_t filled = limit;
  for (std::size_t index = sizes.size(); index-- > 0;) {
    if (is_taken[index]) continue;
    if (filled >= limit) {
      buckets.emplace_back();
      filled = 0;
    }
    buckets.back().push_back(index);
    filled += sizes[index];
  }
  return buckets;
}

Plan::Plan(std::string optimizer, std::span<const Entry> entries, const Indices& reduced,
           std::size_t bucket_size, const Groups& groups)
    : name(std::move(optimizer)), bucket_of(entries.size(), kNoBucket) {
  std::vector<std::size_t> sizes;
  std::size_t on_gpu = 0;
  for (const std::size_t index : reduced) {
    sizes.push_back(entries[index].bytes);
    on_gpu += entries[index].is_on_gpu ? 1 : 0;
  }
  is_on_cpu = on_gpu == 0;
  // Autograd runs the hooks of CPU and GPU parameters on two threads at once, so a mixture gets one
  // bucket, which leaves when both are done.
  const bool is_mixed = on_gpu != 0 && on_gpu != reduced.size();
  for (const Indices& positions :
       is_mixed ? cut_into_buckets(sizes, SIZE_MAX)
                : cut_into_buckets(sizes, bucket_size, restricted(groups, reduced))) {
    std::vector<Entry>& bucket = buckets.emplace_back();
    for (const std::size_t position : positions) {
      bucket.push_back(entries[reduced[position]]);
      parameters.push_back(bucket.back().parameter.get());
      bucket_of[reduced[position]] = buckets.size() - 1;
    }
  }
}

}  // namespace roundel::reducer
