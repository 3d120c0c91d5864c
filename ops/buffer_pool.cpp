#include "ops/buffer_pool.hpp"

#include <sys/mman.h>

#include <algorithm>

namespace roundel {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

/// Requests transparent huge pages, so that one page fault maps 512 pages. A refusal is harmless.
void ask_for_huge_pages(const Buffer& buffer) {
  void* start = buffer.data();
  std::size_t room = buffer.capacity();
  if (std::align(kHugePage, kHugePage, start, room) == nullptr) return;
  madvise(start, room / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace

std::shared_ptr<std::byte> BufferPool::lend(std::size_t size) {
  /// A buffer in use. It returns to the pool when destroyed, if the pool still exists.
  struct Loan {
    Loan(Buffer lent, std::weak_ptr<BufferPool> lender)
        : buffer(std::move(lent)), pool(std::move(lender)) {}
    ~Loan() {
      if (const auto lender = pool.lock()) lender->keep(std::move(buffer));
    }

    Buffer buffer;
    std::weak_ptr<BufferPool> pool;
  };
  const auto loan = size < kLeastBytes
                        ? std::make_shared<Loan>(Buffer(size), std::weak_ptr<BufferPool>())
                        : std::make_shared<Loan>(take(size), weak_from_this());
  return {loan, loan->buffer.data()};
}

Buffer BufferPool::take(std::size_t size) {
  std::unique_lock lock(mutex_);
  // The most recently returned buffer is the likeliest to be in the CPU's cache.
  const auto fit = std::find_if(idle_.rbegin(), idle_.rend(), [size](const Buffer& buffer) {
    return size <= buffer.capacity() && buffer.capacity() - size <= size / 4;
  });
  if (fit == idle_.rend()) {
    lock.unlock();
    Buffer fresh(size);
    ask_for_huge_pages(fresh);
    return fresh;
  }
  Buffer used = std::move(*fit);
  idle_.erase(std::next(fit).base());
  idle_bytes_ -= used.capacity();
  return used;
}

void BufferPool::keep(Buffer buffer) {
  // Never blocks: in a forked child, the lock may be held by a thread that no longer exists.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || buffer.capacity() > kMostIdleBytes) return;
  idle_bytes_ += buffer.capacity();
  idle_.push_back(std::move(buffer));
  while (idle_bytes_ > kMostIdleBytes || idle_.size() > kMostIdleBuffers) {
    idle_bytes_ -= idle_.front().capacity();
    idle_.erase(idle_.begin());
  }
}

}  // namespace roundel
