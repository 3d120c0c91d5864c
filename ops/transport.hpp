// Messages between any two ranks: the seam at which tests put threads in place of MPI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace roundel {

/// A send or a receive under way. Destroying it unfinished abandons it.
class Transfer {
 public:
  virtual ~Transfer() = default;
  virtual bool finished() = 0;
};

/// Each has its own reader.
enum class OobQueue : std::uint8_t { kWatchdog, kTrace };

/// A plain value.
struct OobMessage {
  int peer = 0;
  std::string text;
};

/// Messages from one rank with one tag arrive in order. No call blocks; a failure throws
/// CollectiveError. One thread at a time, transfers included.
class Transport {
 public:
  /// The longest message: MPI counts in `int`.
  static constexpr std::size_t kMaxMessage = std::size_t{1} << 30;

  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  /// For each rank, the lowest rank on its host.
  [[nodiscard]] virtual const std::vector<int>& hosts() const = 0;

  virtual std::unique_ptr<Transfer> send(int to, int tag, std::span<const std::byte> data) = 0;
  /// `data` has exactly the size of the message.
  virtual std::unique_ptr<Transfer> receive(int from, int tag, std::span<std::byte> data) = 0;
  /// The size of the next message, if one has arrived.
  virtual std::optional<std::size_t> probe(int from, int tag) = 0;

  /// Letters come from any rank at any time, and may never be read. A failure loses the letter.
  virtual void send_oob(OobQueue box, int to, std::string text) = 0;
  virtual std::optional<OobMessage> receive_oob(OobQueue box) = 0;

  /// Marks the job as failed: peers may be mid-message, so no orderly close is to be tried.
  virtual void abandon() = 0;
};

}  // namespace roundel
