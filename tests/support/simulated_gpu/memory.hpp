// Simulated device memory. It starts as garbage, is poisoned when freed and never reused, and every
// access is checked against it.
#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace roundel::test {

/// Any thread may call anything.
class Memory {
 public:
  /// In place of an ordinal.
  static constexpr int kPinned = -1;
  /// All ones, which is a NaN in every float type.
  static constexpr std::byte kPoison{0xFF};

  /// The block is not usable until set_live(), and is null if `size` is more than is left.
  void* allocate(int ordinal, std::size_t size, std::size_t capacity);
  /// Returns false if `data` is no block's start, or is in that state already.
  bool set_live(void* data, bool is_live);

  /// What is wrong with an access from device `ordinal`, or nothing.
  [[nodiscard]] std::string fault(const void* data, std::size_t size, int ordinal,
                                  bool allows_foreign) const;
  [[nodiscard]] std::size_t live_blocks() const;

 private:
  struct Block {
    std::vector<std::byte> bytes;
    int ordinal;
    bool is_live;
  };

  mutable std::mutex mutex_;
  std::map<const std::byte*, Block, std::greater<>> blocks_;
};

}  // namespace roundel::test
