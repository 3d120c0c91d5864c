// Stream synchronisation: orders one operation between the framework's CUDA stream and Roundel's,
// without blocking the host. It has three phases:
//   1. submission records `ready` on the framework's stream;
//   2. our stream waits for `ready`, does the work, and records `done`;
//   3. the framework's stream waits for `done`.
// The host must have issued each phase before it issues the next. If the framework's stream is
// capturing a CUDA graph, these events make our work a branch of that graph.
#pragma once

#include <atomic>

#include "runtime/submission/captures.hpp"

namespace roundel {

/// The CUDA events and device memory of one operation on GPU tensors. Its methods are listed by
/// phase, and each phase runs on one thread at a time. Any thread may call has_passed() and
/// is_in_use().
class StreamSync {
 public:
  /// Does phase 1. `origin` is the framework's stream, whose work produces the tensors.
  /// `allocation_stream` allocates the result, and frees it if nobody takes it.
  StreamSync(gpu::Stream origin, gpu::Stream allocation_stream,
             std::shared_ptr<gpu::EventPool> events, std::shared_ptr<Capture> capture = nullptr);
  StreamSync(const StreamSync&) = delete;
  StreamSync& operator=(const StreamSync&) = delete;
  ~StreamSync();

  [[nodiscard]] const gpu::Stream& origin() const { return origin_; }
  /// Null unless the operation is being captured.
  [[nodiscard]] Capture* capture() const { return capture_.get(); }

  /// These two allocate device memory, and throw CollectiveError if there is no room.
  void allocate_result(std::size_t size);
  /// Allocates the tensors of an identity contribution. The memory lasts as long as this object.
  std::byte* allocate_zeros(std::size_t size);
  /// Repeats `word` over a part of that memory, in place of the zeros.
  void fill(std::span<std::byte> part, std::uint64_t word);
  /// Records that the device may touch the tensors from now on, even if the operation fails.
  void commit() { state_ = State::kCommitted; }
  /// Starts phase 2: returns the event that our stream must wait for. Throws CollectiveError if the
  /// operation's capture has ended.
  [[nodiscard]] const gpu::Event& begin() const;
  [[nodiscard]] std::byte* result() const { return result_.data(); }
  /// Ends phase 2: records `done` on our stream.
  void end(const gpu::Stream& ours);
  /// Records that the work has been aborted. Unlike the rest of phase 2, it may come after phase 3.
  void mark_lost(std::string reason);

  /// Does phase 3. Throws CollectiveError if the work is known to have been aborted.
  void make_stream_wait(gpu::StreamHandle consumer) const;
  /// Does phase 3, and enqueues a copy of the result to `destination` on `consumer`. The result can
  /// be taken once.
  void take_result(void* destination, gpu::StreamHandle consumer);

  /// Throws CollectiveError if the work is known to have been aborted.
  void check() const;
  /// Whether the device has finished the work, which must not be captured. Throws CollectiveError
  /// if the device has failed.
  [[nodiscard]] bool has_passed() const;
  /// Whether the device may still touch the tensors. After a failure that is unknown, so it is
  /// true. Captured tensors count as in use until the capture ends, and are then the graph's.
  [[nodiscard]] bool is_in_use() const noexcept;

 private:
  enum class State : std::uint8_t { kSubmitted, kCommitted, kEnded, kLost };

  void mark_ready_after_allocation();
  [[nodiscard]] bool is_capture_open() const;

  gpu::Stream origin_;
  gpu::Stream allocation_stream_;
  std::shared_ptr<gpu::EventPool> events_;
  std::shared_ptr<Capture> capture_;
  gpu::Event ready_;
  gpu::Event done_;
  std::atomic<State> state_{State::kSubmitted};
  std::string lost_because_;
  std::span<std::byte> result_;
  std::span<std::byte> zeros_;
};

}  // namespace roundel
