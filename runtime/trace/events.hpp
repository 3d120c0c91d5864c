// The events that a rank records for the timeline, and their encoding for the trip to rank 0.
#pragma once

#include <mutex>

#include "runtime/base/backoff.hpp"
#include "runtime/base/wire.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel::trace {

/// A time on the monotonic clock of the rank that read it.
using Nanoseconds = std::int64_t;

inline Nanoseconds since_boot() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

/// A change in the state of an operation, or the end of a round of negotiation. A plain value.
struct TimelineEvent {
  enum class Type : std::uint8_t {
    kSubmitted,   // `text` is the operation's name
    kReady,       // `text` is the span's name
    kDone,        // `text` is JSON for the span's arguments
    kRoundEnded,  // of the global process set, started at `begun`; round 0 is init()'s
  };

  Type type = Type::kRoundEnded;
  std::uint64_t id = 0;  // of the operation or the round
  Nanoseconds time = 0;
  Nanoseconds begun = 0;
  Kind kind = Kind::kBarrier;
  std::string text{};

  void encode(std::string& bytes) const;
  static std::vector<TimelineEvent> decode_all(std::string_view bytes);
};

/// Collects this rank's encoded events until the Tracer takes them. Any thread may call anything.
class EventBuffer {
 public:
  /// Beyond this, new operations go unrecorded until the buffer has been taken.
  static constexpr std::size_t kMostBytes = 16 << 20;

  [[nodiscard]] bool is_on() const { return is_on_.load(std::memory_order_relaxed); }
  void turn(bool on) { is_on_ = on; }

  /// Records a submission, and sets the operation's `trace_id`. Call ready() and done() only for an
  /// operation that has such an id.
  void submitted(Operation& operation);
  void ready(const Operation& operation);
  void done(const Operation& operation, std::string_view path, std::string_view error);
  void round_ended(std::uint64_t round, Nanoseconds begun);

  std::string take();
  [[nodiscard]] bool has_overflowed() const { return has_overflowed_; }

 private:
  void add(const TimelineEvent& event);

  std::atomic<bool> is_on_{false};
  std::atomic<bool> has_overflowed_{false};
  std::atomic<std::size_t> size_{0};
  std::atomic<std::uint64_t> operations_{0};
  std::mutex mutex_;
  std::string bytes_;
};

/// Quotes and escapes text for JSON. Bytes that are not UTF-8 are replaced.
std::string json_string(std::string_view text);
/// The name that Horovod's timeline gives to the span of an operation of this kind.
std::string span_name(Kind kind);

}  // namespace roundel::trace
