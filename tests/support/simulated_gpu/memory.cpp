#include "tests/support/simulated_gpu/memory.hpp"

#include <algorithm>

namespace roundel::test {

void* SimulatedMemory::allocate(int ordinal, std::size_t size, std::size_t capacity) {
  const std::lock_guard lock(mutex_);
  std::size_t used = size;
  for (const auto& [start, block] : blocks_) {
    if (block.is_live && block.ordinal == ordinal) used += block.bytes.size();
  }
  if (used > capacity) return nullptr;
  Block block{std::vector(std::max<std::size_t>(size, 1), std::byte{0xCD}), ordinal, false};
  std::byte* const start = block.bytes.data();
  blocks_.emplace(start, std::move(block));
  return start;
}

bool SimulatedMemory::set_live(void* data, bool is_live) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(static_cast<std::byte*>(data));
  if (found == blocks_.end() || found->second.is_live == is_live) return false;
  Block& block = found->second;
  block.is_live = is_live;
  if (!is_live) std::fill(block.bytes.begin(), block.bytes.end(), kPoison);
  return true;
}

std::string SimulatedMemory::fault(const void* data, std::size_t size, int ordinal,
                                   bool allows_foreign) const {
  if (size == 0) return {};
  const auto* const first = static_cast<const std::byte*>(data);
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.lower_bound(first);
  if (found == blocks_.end() || first >= found->first + found->second.bytes.size()) {
    return allows_foreign ? "" : "an access to memory that is not the device's";
  }
  const Block& block = found->second;
  if (!block.is_live) return "an access to memory that is freed, or not yet allocated";
  if (first + size > found->first + block.bytes.size()) return "an access out of bounds";
  if (block.ordinal != kPinned && block.ordinal != ordinal) return "an access to another GPU";
  return {};
}

std::size_t SimulatedMemory::live_blocks() const {
  const std::lock_guard lock(mutex_);
  return static_cast<std::size_t>(std::count_if(
      blocks_.begin(), blocks_.end(), [](const auto& entry) { return entry.second.is_live; }));
}

}  // namespace roundel::test
