// The interface for point-to-point messages. MPI and Unix sockets implement it, and tests do so
// with threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace roundel {

/// A send or a receive in flight, like an MPI_Request. Destroying it unfinished abandons it.
class Transfer {
 public:
  virtual ~Transfer() = default;
  virtual bool finished() = 0;
};

/// The queues of out-of-band messages. There is one for each component that reads them.
enum class OobQueue : std::uint8_t { kWatchdog, kTrace, kMessages };

/// An out-of-band message, which is sent outside any collective. `peer` is the rank at the other
/// end. A plain value.
struct OobMessage {
  int peer = 0;
  std::string text;
};

/// Non-blocking, tagged messages between any two ranks of the job. Messages from one rank with one
/// tag arrive in order. A failure throws CollectiveError. One thread at a time may use a transport
/// and its transfers.
class Transport {
 public:
  /// The longest message: MPI counts in `int`.
  static constexpr std::size_t kMaxMessage = std::size_t{1} << 30;

  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  /// For each rank, the lowest rank on its host.
  [[nodiscard]] virtual const std::vector<int>& hosts() const = 0;
  /// What carries the messages, in words for the user.
  [[nodiscard]] virtual std::string_view name() const = 0;

  virtual std::unique_ptr<Transfer> send(int to, int tag, std::span<const std::byte> data) = 0;
  /// `data` has exactly the size of the message.
  virtual std::unique_ptr<Transfer> receive(int from, int tag, std::span<std::byte> data) = 0;
  /// The size of the next message, if one has arrived.
  virtual std::optional<std::size_t> probe(int from, int tag) = 0;

  /// Out-of-band messages may come from any rank at any time, and may never be read. Those of
  /// one rank and queue arrive in order. A failure loses the message, and does not throw.
  virtual void send_oob(OobQueue queue, int to, std::string text) = 0;
  virtual std::optional<OobMessage> receive_oob(OobQueue queue) = 0;

  /// Marks the job as failed: peers may be mid-message, so no orderly close is to be tried.
  virtual void abandon() = 0;
};

}  // namespace roundel
