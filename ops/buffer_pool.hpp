// A caching allocator for large host buffers. Faulting in fresh pages costs more than the copy that
// fills them.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "ops/buffer.hpp"

namespace roundel {

/// A pool that keeps released buffers for reuse. Any thread may call anything, and may release a
/// buffer at any time, even after the pool has been destroyed.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  static constexpr std::size_t kLeastBytes = std::size_t{128} << 10;  // malloc reuses smaller ones
  static constexpr std::size_t kMostIdleBytes = std::size_t{256} << 20;
  static constexpr std::size_t kMostIdleBuffers = 8;

  /// Returns an uninitialised buffer, at most a quarter larger than `size`.
  std::shared_ptr<std::byte> lend(std::size_t size);
  [[nodiscard]] std::size_t idle_bytes() const { return idle_bytes_; }

 private:
  Buffer take(std::size_t size);
  void keep(Buffer buffer);

  std::mutex mutex_;
  std::vector<Buffer> idle_;  // oldest first
  std::atomic<std::size_t> idle_bytes_ = 0;
};

}  // namespace roundel
