// Simulated device memory.
#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace roundel::test {

/// An allocator that catches bad accesses. Its memory starts as garbage, is poisoned when freed and
/// is never reused, and fault() checks an access against it. Any thread may call anything.
class SimulatedMemory {
 public:
  /// The ordinal that stands for pinned host memory.
  static constexpr int kPinned = -1;
  /// All ones, which is a NaN in every float type.
  static constexpr std::byte kPoison{0xFF};

  /// Returns a block that is not usable until set_live(), or null if the device's live blocks would
  /// then exceed `capacity`.
  void* allocate(int ordinal, std::size_t size, std::size_t capacity);
  /// Marks a block as allocated or freed. Returns false if `data` is not the start of a block, or
  /// the block is in that state already.
  bool set_live(void* data, bool is_live);

  /// Says what is wrong with an access from device `ordinal`, or returns an empty string.
  [[nodiscard]] std::string fault(const void* data, std::size_t size, int ordinal,
                                  bool allows_foreign) const;
  [[nodiscard]] std::size_t live_blocks() const;

 private:
  /// One allocation.
  struct Block {
    std::vector<std::byte> bytes;
    int ordinal;
    bool is_live;
  };

  mutable std::mutex mutex_;
  std::map<const std::byte*, Block, std::greater<>> blocks_;
};

}  // namespace roundel::test
