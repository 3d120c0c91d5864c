// Owned, uninitialised bytes.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace roundel {

inline constexpr std::size_t kCacheLine = 64;

/// An uninitialised heap allocation that is aligned to a cache line. One thread at a time.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t size) { reserve(size); }

  /// Makes room for `size` bytes. Growing discards the contents.
  std::byte* reserve(std::size_t size) {
    if (!data_ || size > capacity_) {
      data_.reset(static_cast<std::byte*>(::operator new(size, kAlignment)));
      capacity_ = size;
    }
    return data();
  }

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Release {
    void operator()(std::byte* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<std::byte, Release> data_;
  std::size_t capacity_ = 0;
};

}  // namespace roundel
