#include "ops/nccl/staging.hpp"

#include <bit>

namespace roundel::gpu {

std::shared_ptr<std::byte> Staging::borrow(std::size_t size) {
  for (auto block = blocks_.lower_bound(size); block != blocks_.end(); ++block) {
    if (block->second.use_count() == 1) return block->second;
  }
  const std::size_t rounded = std::bit_ceil(size);
  return blocks_.emplace(rounded, stream_.device().allocate_pinned(rounded))->second;
}

Task Staging::drain() const {
  const Event end(stream_.device());
  stream_.record(end);
  co_await until([&end] { return end.has_passed(); });
}

}  // namespace roundel::gpu
