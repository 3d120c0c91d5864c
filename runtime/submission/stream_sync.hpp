// Orders one operation between the framework's stream and ours, without blocking the host:
//   1. submission records `ready` on the framework's stream;
//   2. our stream waits for `ready`, does the work, and records `done`;
//   3. the framework's stream waits for `done`.
// Each step needs the one before to have happened on the host.
#pragma once

#include <atomic>

#include "ops/nccl/stream.hpp"

namespace roundel {

/// The three groups of calls follow each other as the steps do, each from one thread at a time.
/// Any thread may call the last two.
class StreamSync {
 public:
  /// `origin` has the work that produces the tensors. `janitor` allocates the result, and frees
  /// it if nobody takes it.
  StreamSync(gpu::Stream origin, gpu::Stream allocation_stream);
  StreamSync(const StreamSync&) = delete;
  StreamSync& operator=(const StreamSync&) = delete;
  ~StreamSync();

  [[nodiscard]] const gpu::Stream& origin() const { return origin_; }

  /// These two throw CollectiveError if there is no room.
  void allocate_result(std::size_t size);
  /// For an operation with no tensors of the framework's. The memory lasts as long as this.
  std::byte* allocate_zeros(std::size_t size);
  /// From here on the device may touch the tensors, even if the operation fails.
  void commit() { state_ = State::kCommitted; }
  /// Does nothing the second time.
  void begin(const gpu::Stream& ours);
  [[nodiscard]] std::byte* result() const { return result_.data(); }
  void end(const gpu::Stream& ours);
  /// The work has been aborted. Unlike the others of its group, it may come after step 3.
  void lose(std::string reason);

  /// Throws CollectiveError if the work is known to be lost.
  void make_stream_wait(gpu::StreamHandle consumer) const;
  /// Moves the result to `destination`, in the order of `consumer`. It can be taken once.
  void take_result(void* destination, gpu::StreamHandle consumer);

  /// Whether the device has done the work. Throws CollectiveError if it has failed.
  [[nodiscard]] bool has_passed() const;
  /// Whether the device may yet touch the tensors. After a failure there is no telling, so always.
  [[nodiscard]] bool is_in_use() const noexcept;

 private:
  enum class State : std::uint8_t { kSubmitted, kCommitted, kEnded, kLost };

  void mark_ready_after_allocation();

  gpu::Stream origin_;
  gpu::Stream allocation_stream_;
  gpu::Event ready_;
  gpu::Event done_;
  std::atomic<State> state_{State::kSubmitted};
  bool has_begun_ = false;
  std::string lost_because_;
  std::span<std::byte> result_;
  std::span<std::byte> zeros_;
};

}  // namespace roundel
