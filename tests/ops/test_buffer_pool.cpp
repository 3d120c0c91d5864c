// Tests when BufferPool reuses a buffer, and how much it keeps.
#include <doctest/doctest.h>

#include "ops/buffer_pool.hpp"

namespace roundel::test {

TEST_CASE("a buffer is lent again only once it has been dropped, and for about its size") {
  constexpr std::size_t kSize = 4 * BufferPool::kLeastBytes;
  auto pool = std::make_shared<BufferPool>();
  std::shared_ptr<std::byte> first = pool->lend(kSize);
  const std::byte* const address = first.get();
  const std::shared_ptr<std::byte> second = pool->lend(kSize);
  CHECK(second.get() != address);
  first.reset();
  CHECK(pool->lend(kSize / 2).get() != address);
  CHECK(pool->lend(kSize - 100).get() == address);
  CHECK(pool->lend(kSize + 1).get() != address);

  pool.reset();
  std::fill_n(second.get(), kSize, std::byte{1});  // a loan outlives the pool
}

TEST_CASE("what a pool keeps is bounded in bytes and in buffers") {
  for (const std::size_t size : {BufferPool::kLeastBytes, BufferPool::kMostIdleBytes / 2}) {
    const auto pool = std::make_shared<BufferPool>();
    std::vector<std::shared_ptr<std::byte>> loans(BufferPool::kMostIdleBuffers + 1);
    for (auto& loan : loans) loan = pool->lend(size);
    CHECK(pool->idle_bytes() == 0);
    loans.clear();
    CHECK(pool->idle_bytes() ==
          std::min(BufferPool::kMostIdleBuffers * size, BufferPool::kMostIdleBytes));
  }
}

}  // namespace roundel::test
