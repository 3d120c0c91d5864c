// Streams and events. Every call returns once the work is queued, and throws CollectiveError.
#pragma once

#include "ops/byte_list.hpp"
#include "ops/layout.hpp"
#include "ops/nccl/device.hpp"
#include "ops/nccl/kernels/convert.hpp"

namespace roundel::gpu {

/// Copies share one event. Any thread may call anything.
class Event {
 public:
  explicit Event(const Device& device) : Event(device, false) {}
  /// It is slower to record and to wait for.
  static Event timed(const Device& device) { return {device, true}; }

  /// Whether the device has got to where this was last recorded.
  [[nodiscard]] bool has_passed() const;
  /// Both are timed, and have passed.
  [[nodiscard]] double seconds_since(const Event& earlier) const;

 private:
  friend class Stream;

  Event(const Device& device, bool is_timed);

  Device device_;
  std::shared_ptr<CUevent_st> handle_;
};

/// Elements to convert. Both ends are aligned to their own element's size.
struct Run {
  std::byte* from;
  std::byte* to;
  std::size_t count;
};

/// Copies share one stream. Any thread may call anything.
class Stream {
 public:
  /// A new one.
  explicit Stream(const Device& device);
  /// Somebody else's.
  Stream(const Device& device, StreamHandle handle);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] StreamHandle handle() const { return handle_.get(); }
  [[nodiscard]] bool is_capturing() const;

  void record(const Event& event) const;
  /// `event` must have been recorded: CUDA takes one that has not as passed.
  void wait(const Event& event) const;

  [[nodiscard]] std::byte* allocate(std::size_t size) const;
  /// Has the pool behind allocate() take its first memory now, if it can, so that small results
  /// still find room once the framework's cache has filled the GPU.
  void prime_pool() const;
  /// Never throws.
  void free(std::byte* data) const;
  /// allocate(), with free() on this stream when the last copy goes.
  [[nodiscard]] std::shared_ptr<std::byte> borrow(std::size_t size) const;

  void clear(std::span<std::byte> bytes) const;
  /// Either side may be in host memory. Bytes that the two lists share are skipped.
  void copy(const ByteList& from, const ByteList& to) const;
  /// Both are on the device, and have one shape and dtype.
  void copy(const TensorView& from, const TensorView& to) const;
  /// One launch for every ConvertBatch::kMostRuns runs.
  void convert(Conversion conversion, std::vector<Run> runs) const;

 private:
  Device device_;
  std::shared_ptr<CUstream_st> handle_;
};

}  // namespace roundel::gpu
