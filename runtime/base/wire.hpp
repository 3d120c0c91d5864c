// The binary encoding of control messages. It has no version number, because init() checks that all
// ranks run the same release.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "roundel/types.hpp"

namespace roundel::wire {

/// Appends a varint: seven bits to a byte, low bits first.
inline void put_number(std::string& bytes, std::uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes.push_back(static_cast<char>(number | 0x80));
  bytes.push_back(static_cast<char>(number));
}

inline void put_text(std::string& bytes, std::string_view text) {
  put_number(bytes, text.size());
  bytes.append(text);
}

template <typename T>
void put_raw(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// Reads what the functions above wrote. One thread at a time.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <typename T = std::uint64_t>
  T number() {
    std::uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(take(1)[0]);
      number |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) break;
    }
    return static_cast<T>(number);
  }

  std::string_view text() { return take(number()); }
  [[nodiscard]] bool is_at_end() const { return rest_.empty(); }

  template <typename T>
  T raw() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

 private:
  std::string_view take(std::size_t size) {
    if (size > rest_.size()) {
      throw CollectiveError(
          "a control message from another rank is truncated; check that all ranks run the same "
          "build of Roundel");
    }
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace roundel::wire
