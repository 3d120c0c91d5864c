// Byte streams among the ranks of one host: a ring buffer in shared memory for each ordered pair.
#pragma once

#include <memory>

#include "ops/buffer.hpp"
#include "ops/byte_stream.hpp"
#include "ops/shm/doorbell.hpp"

namespace roundel::shm {

/// One rank's view of its host's rings. Most pairs never talk, so the memory should be of a kind
/// that takes no room until it is touched. Any thread may call anything.
class RingTable {
 public:
  static std::size_t bytes_for(std::size_t ranks);

  /// `memory` has bytes_for(ranks) zeros, is aligned to a cache line, and must outlive the streams.
  RingTable(std::byte* memory, std::size_t ranks, std::size_t local_rank);

  /// The stream to a local rank, which may be this one. `bell` is that rank's. Call it once for
  /// each.
  [[nodiscard]] std::unique_ptr<ByteStream> connect(std::size_t peer, Doorbell& bell) const;
  /// Closes this rank's end of every stream.
  void close() const { closed_[own_].value = 1; }

 private:
  class RingStream;

  /// A number that one rank writes, in a cache line of its own.
  struct alignas(kCacheLine) Counter {
    std::atomic<std::uint64_t> value;
  };

  std::size_t ranks_;
  std::size_t own_;
  Counter* closed_;    // by rank
  Counter* counters_;  // for each ring, the bytes written and the bytes read
  std::byte* rings_;
};

}  // namespace roundel::shm
