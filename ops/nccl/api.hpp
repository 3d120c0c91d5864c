// The interface through which all calls to CUDA, our kernels and NCCL go, so that tests can put a
// simulated GPU behind it. No collective may make the host wait for a stream, so no call does that.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/nccl/nccl_library.hpp"
#include "roundel/types.hpp"

struct CUevent_st;  // NOLINT(readability-identifier-naming): NVIDIA's name

namespace roundel::gpu {

struct ConvertBatch;
struct StridedCopy;

using EventHandle = CUevent_st*;

/// The number of one capture of a CUDA graph. No two in a process have the same.
using CaptureId = unsigned long long;  // NOLINT(google-runtime-int): CUDA's type
inline constexpr CaptureId kNoCapture = 0;

/// cudaError_t. Only the values that we act on are named.
enum class Status : int {
  kSuccess = 0,
  kOutOfMemory = 2,
  kStubLibrary = 34,
  kInsufficientDriver = 35,
  kDeviceUnavailable = 46,
  kInvalidDeviceFunction = 98,
  kNoDevice = 100,
  kNoKernelImage = 209,
  kUnsupportedPtx = 222,
  kNotReady = 600,
};

/// The CUDA versions of the build and of the driver, as 1000 * major + 10 * minor.
struct Versions {
  int toolkit = 0;
  int driver = 0;             // the newest CUDA that it supports, or 0 if there is none
  std::string architectures;  // that the kernels were compiled for, such as "80,90"
};

/// The oldest Versions::driver that has cuCtxRecordEvent.
inline constexpr int kRecordsAllStreams = 12050;

/// The identity of one GPU.
struct DeviceInfo {
  std::string name;
  std::string bus_id;
  int architecture = 0;  // such as 90
};

/// The CUDA runtime calls that Roundel uses. Each does what the CUDA function with a similar name
/// does. Any thread may call anything.
class Api {
 public:
  virtual ~Api() = default;

  // These create no context.
  virtual Versions versions() = 0;
  virtual std::string describe(Status status) = 0;
  virtual Status count_devices(int& count) = 0;
  virtual Status describe_device(int ordinal, DeviceInfo& info) = 0;
  /// Returns nothing if this thread has no context yet, where cudaGetDevice would answer 0.
  virtual std::optional<int> current_device() = 0;
  /// Returns NCCL, which the first call loads.
  virtual const nccl::Library& nccl() = 0;

  virtual Status set_device(int ordinal) = 0;

  // The rest act on this thread's current device.

  /// Loads the kernels now, since doing so on first launch can wait for the whole device.
  virtual Status prepare_device() = 0;

  /// Creates a non-blocking stream of the highest priority.
  virtual Status create_stream(StreamHandle& stream) = 0;
  virtual Status destroy_stream(StreamHandle stream) = 0;
  virtual Status capture_of(StreamHandle stream, CaptureId& capture) = 0;
  /// Has the graph that the stream is capturing hold `token`, for as long as it can be replayed.
  /// Releasing the token must not call CUDA.
  virtual Status give_to_graph(StreamHandle stream, std::shared_ptr<void> token) = 0;

  virtual Status create_event(EventHandle& event, bool is_timed) = 0;
  virtual Status destroy_event(EventHandle event) = 0;
  virtual Status record(EventHandle event, StreamHandle stream) = 0;
  /// Records the work of all the device's streams. The driver must have kRecordsAllStreams.
  virtual Status record_all(EventHandle event) = 0;
  virtual Status wait(StreamHandle stream, EventHandle event) = 0;
  virtual Status query(EventHandle event) = 0;
  /// Both events must have timing enabled, and have completed.
  virtual Status elapsed(float& milliseconds, EventHandle from, EventHandle to) = 0;

  /// Waits for the whole device, as freeing either kind of memory below does. It is for shutdown.
  virtual Status synchronize() = 0;
  virtual Status allocate(void*& data, std::size_t size) = 0;
  virtual Status free(void* data) = 0;
  virtual Status allocate_pinned(void*& data, std::size_t size) = 0;
  virtual Status free_pinned(void* data) = 0;

  // These take effect in stream order.
  virtual Status allocate_async(void*& data, std::size_t size, StreamHandle stream) = 0;
  virtual Status free_async(void* data, StreamHandle stream) = 0;
  virtual Status clear(void* data, std::size_t size, StreamHandle stream) = 0;
  virtual Status copy(void* to, const void* from, std::size_t size, StreamHandle stream) = 0;
  virtual Status convert(const ConvertBatch& batch, StreamHandle stream) = 0;
  virtual Status copy_strided(const StridedCopy& copy, StreamHandle stream) = 0;
};

/// Returns the implementation over real CUDA, which loads the driver on first use. Throws
/// CollectiveError in a build without CUDA. It is exported so that a preloaded library can replace
/// it.
ROUNDEL_API Api& load_api();

}  // namespace roundel::gpu
