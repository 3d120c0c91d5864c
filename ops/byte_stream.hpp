// The interface under send and receive: bytes that flow both ways between two ranks.
#pragma once

#include <cstddef>
#include <span>

namespace roundel {

/// One rank's end of a connection, which behaves like a non-blocking socket. It keeps no pointer
/// to the caller's memory, so a transfer can be dropped at any time. One thread at a time.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  /// These two move as many of the bytes as they can at once, and return how many that was.
  virtual std::size_t write(std::span<const std::byte> bytes) = 0;
  virtual std::size_t read(std::span<std::byte> bytes) = 0;
  /// Sends whatever write() has held back.
  virtual void flush() {}
  /// Whether the peer has closed its end, and all that it had written has been read.
  [[nodiscard]] virtual bool has_ended() const = 0;
};

}  // namespace roundel
