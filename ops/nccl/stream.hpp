// CUDA streams and events. Every call returns once its work is queued, and throws CollectiveError
// if it fails.
#pragma once

#include <mutex>

#include "ops/byte_list.hpp"
#include "ops/layout.hpp"
#include "ops/nccl/device.hpp"
#include "ops/nccl/kernels/convert.hpp"

namespace roundel::gpu {

/// A reference-counted CUDA event. Any thread may call anything.
class Event {
 public:
  explicit Event(const Device& device) : Event(device, false) {}
  /// Creates an event with timing enabled, which is slower to record and to wait for.
  static Event timed(const Device& device) { return {device, true}; }

  /// Records the work so far of all the device's streams: see Api::record_all().
  void record_all() const { device_.call(&Api::record_all, handle_.get()); }
  /// Whether the work before the event's last record has completed, as in cudaEventQuery.
  [[nodiscard]] bool has_passed() const;
  /// Both events must have timing enabled, and have completed.
  [[nodiscard]] double seconds_since(const Event& earlier) const;

 private:
  friend class Stream;

  Event(const Device& device, bool is_timed);

  Device device_;
  std::shared_ptr<CUevent_st> handle_;
};

/// Events that are not in use, kept so that an operation need not create any. Any thread may call
/// anything.
class EventPool {
 public:
  explicit EventPool(const Device& device) : device_(device) { spare_.reserve(kMostSpare); }

  Event take();
  void give(Event event) noexcept;

 private:
  static constexpr std::size_t kMostSpare = 512;

  Device device_;
  std::mutex mutex_;
  std::vector<Event> spare_;
};

/// A contiguous array to convert. `from` and `to` are each aligned to their element's size.
struct Run {
  std::byte* from;
  std::byte* to;
  std::size_t count;
};

/// A reference-counted CUDA stream, and the work that can be queued on it. Any thread may call
/// anything.
class Stream {
 public:
  /// Creates a stream.
  explicit Stream(const Device& device);
  /// Wraps an existing stream, without owning it.
  Stream(const Device& device, StreamHandle handle);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] StreamHandle handle() const { return handle_.get(); }
  /// The capture of a CUDA graph that the stream is part of, or kNoCapture.
  [[nodiscard]] CaptureId capture() const;
  [[nodiscard]] bool is_capturing() const { return capture() != kNoCapture; }

  void record(const Event& event) const;
  /// `event` must have been recorded, since CUDA treats an unrecorded event as complete.
  void wait(const Event& event) const;

  [[nodiscard]] std::byte* allocate(std::size_t size) const;
  /// Makes the pool behind allocate() reserve its first memory now, if it can, so that small
  /// results still find room once the framework's caching allocator has filled the GPU.
  void prime_pool() const;
  /// Frees memory from allocate(), in stream order. It never throws.
  void free(std::byte* data) const;
  /// Like allocate(), but the memory is freed on this stream when the last reference is dropped.
  [[nodiscard]] std::shared_ptr<std::byte> borrow(std::size_t size) const;

  void clear(std::span<std::byte> bytes) const;
  /// Repeats `word` over `bytes`, which are whole, aligned words.
  void fill(std::span<std::byte> bytes, std::uint64_t word) const;
  /// Either side may be in host memory. Bytes that the two lists share are skipped.
  void copy(const ByteList& from, const ByteList& to) const;
  /// Both tensors are on the device, and have the same shape and dtype.
  void copy(const TensorView& from, const TensorView& to) const;
  /// Runs a batched kernel, with one launch for every ConvertBatch::kMostRuns runs.
  void convert(Conversion conversion, std::vector<Run> runs) const;

 private:
  Device device_;
  std::shared_ptr<CUstream_st> handle_;
};

}  // namespace roundel::gpu
