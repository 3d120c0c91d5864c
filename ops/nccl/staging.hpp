// Pinned host memory through which device memory reaches the CPU back ends.
#pragma once

#include <map>

#include "ops/nccl/stream.hpp"
#include "ops/task.hpp"

namespace roundel::gpu {

/// A rank's pool of pinned host memory, and the stream that copies to and from it. Blocks are kept
/// until the pool is destroyed, since freeing one can synchronise the whole device. One thread at a
/// time.
class Staging {
 public:
  explicit Staging(const Device& device) : stream_(device) {}

  [[nodiscard]] const Stream& stream() const { return stream_; }

  /// Returns an unused block of at least `size` bytes. Its last user's copies may still be on the
  /// stream, so await drain() before the host touches it.
  std::shared_ptr<std::byte> borrow(std::size_t size);

  /// Ends once the device has done all that is on the stream now.
  Task drain() const;

 private:
  Stream stream_;
  std::multimap<std::size_t, std::shared_ptr<std::byte>> blocks_;  // by size
};

}  // namespace roundel::gpu
