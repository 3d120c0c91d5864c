// Shared memory that has no name, so that nothing outlives the processes that map it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::shm {

/// A mapping of a memfd that processes on one host share. It starts zeroed, and stays mapped for
/// as long as the object lives. Its first `size` bytes are reserved, and the `sparse` bytes after
/// them take no memory until they are touched. Any thread may call data(). Both constructors throw
/// std::system_error.
class Segment {
 public:
  /// What another process needs to open a segment, through /proc, until stop_sharing().
  struct Address {
    std::int32_t process = 0;
    std::int32_t descriptor = 0;
    std::uint64_t token = 0;  // identifies the file, in case the ranks' PID namespaces differ
  };

  explicit Segment(std::size_t size, std::size_t sparse = 0);
  Segment(const Address& address, std::size_t size, std::size_t sparse = 0);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] const Address& address() const { return address_; }
  /// Closes the creator's descriptor, once all others have opened the segment. The mappings stay.
  void stop_sharing();
  /// Aligned to a page.
  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  void map_or_close(int descriptor, bool is_sparse);

  Address address_;
  std::size_t size_;
  int descriptor_ = -1;
  std::byte* data_ = nullptr;
};

}  // namespace roundel::shm
