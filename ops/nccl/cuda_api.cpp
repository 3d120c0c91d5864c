// The implementation of Api over the real CUDA runtime, which is linked statically and loads the
// driver on first use. It shares each device's primary context, and so its streams, with the
// framework.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <set>

#include "ops/nccl/api.hpp"
#include "ops/nccl/kernels/convert.hpp"
#include "ops/nccl/kernels/entry_points.hpp"
#include "ops/nccl/kernels/strided.hpp"

namespace roundel::gpu {
namespace {

constexpr Status status_of(cudaError_t error) { return static_cast<Status>(error); }

static_assert(status_of(cudaErrorMemoryAllocation) == Status::kOutOfMemory);
static_assert(status_of(cudaErrorStubLibrary) == Status::kStubLibrary);
static_assert(status_of(cudaErrorInsufficientDriver) == Status::kInsufficientDriver);
static_assert(status_of(cudaErrorDevicesUnavailable) == Status::kDeviceUnavailable);
static_assert(status_of(cudaErrorInvalidDeviceFunction) == Status::kInvalidDeviceFunction);
static_assert(status_of(cudaErrorNoDevice) == Status::kNoDevice);
static_assert(status_of(cudaErrorNoKernelImageForDevice) == Status::kNoKernelImage);
static_assert(status_of(cudaErrorUnsupportedPtxVersion) == Status::kUnsupportedPtx);
static_assert(status_of(cudaErrorNotReady) == Status::kNotReady);

template <typename Parameters>
Status launch(const void* kernel, Parameters parameters, StreamHandle stream) {
  void* arguments = &parameters;
  return status_of(cudaLaunchKernel(kernel, dim3(parameters.blocks()), dim3(kBlockThreads),
                                    &arguments, 0, stream));
}

/// Makes a call in relaxed capture mode. The call would otherwise invalidate a CUDA graph that
/// another thread is capturing.
template <typename Function, typename... Arguments>
Status outside_captures(Function function, Arguments... arguments) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t error = function(arguments...);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status_of(error);
}

/// By default the pool behind allocate_async() returns all its memory to the system whenever the
/// program synchronises, and every small result would then pay for a new mapping.
void keep_some_pool_memory() {
  int device = 0;
  cudaMemPool_t pool = nullptr;
  std::uint64_t kept = 0;
  std::uint64_t wanted = std::uint64_t{64} << 20;
  if (cudaGetDevice(&device) == cudaSuccess && cudaDeviceGetMemPool(&pool, device) == cudaSuccess &&
      cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept) == cudaSuccess &&
      kept < wanted) {
    cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &wanted);
  }
}

/// A function of the driver's own interface, or null. The toolkit's header need not declare it.
template <typename... Parameters>
auto driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<CUresult (*)(Parameters...)>(driver == nullptr ? nullptr
                                                                         : dlsym(driver, name));
}

std::set<const void*> all_kernels() {
  using Mode = Conversion::Mode;
  std::set<const void*> kernels{strided_kernel(), convert_kernel({.mode = Mode::kFill})};
  for (const std::uint8_t word_size : {1, 2, 4, 8})
    kernels.insert(convert_kernel({.word_size = word_size}));
  for (const Mode mode : {Mode::kPack, Mode::kUnpack, Mode::kAdd}) {
    for (std::uint8_t tensor = 0; DType{tensor} < kInt128; ++tensor) {
      for (std::uint8_t wire = 0; DType{wire} <= kInt128; ++wire) {
        kernels.insert(
            convert_kernel({.mode = mode, .tensor = DType{tensor}, .wire = DType{wire}}));
      }
    }
  }
  return kernels;
}

/// An Api that forwards each call to the CUDA runtime.
class CudaApi final : public Api {
 public:
  Versions versions() override {
    Versions versions{CUDART_VERSION, 0, ROUNDEL_CUDA_ARCHITECTURES};
    cudaDriverGetVersion(&versions.driver);
    return versions;
  }
  std::string describe(Status status) override {
    return cudaGetErrorString(static_cast<cudaError_t>(status));
  }
  Status count_devices(int& count) override { return status_of(cudaGetDeviceCount(&count)); }

  Status describe_device(int ordinal, DeviceInfo& info) override {
    cudaDeviceProp properties{};
    std::array<char, 32> bus_id{};
    cudaError_t error = cudaGetDeviceProperties(&properties, ordinal);
    if (error == cudaSuccess) error = cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), ordinal);
    info = {properties.name, bus_id.data(), 10 * properties.major + properties.minor};
    return status_of(error);
  }

  std::optional<int> current_device() override {
    // Only the driver can tell a thread that has chosen device 0 from one that has not chosen.
    static const auto device_of_context = driver_function<CUdevice*>("cuCtxGetDevice");
    CUdevice device = 0;
    int ordinal = 0;
    if (device_of_context == nullptr || device_of_context(&device) != CUDA_SUCCESS ||
        cudaGetDevice(&ordinal) != cudaSuccess) {
      return std::nullopt;
    }
    return ordinal;
  }

  const nccl::Library& nccl() override {
    static const auto* const library = new nccl::Library(nccl::load_library());
    return *library;
  }

  Status set_device(int ordinal) override { return status_of(cudaSetDevice(ordinal)); }

  Status prepare_device() override {
    for (const void* kernel : all_kernels()) {
      cudaFuncAttributes attributes{};
      const Status status = status_of(cudaFuncGetAttributes(&attributes, kernel));
      if (status != Status::kSuccess) return status;
    }
    keep_some_pool_memory();
    return Status::kSuccess;
  }

  Status create_stream(StreamHandle& stream) override {
    int lowest = 0;
    int highest = 0;
    cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    return outside_captures(cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking, highest);
  }
  Status destroy_stream(StreamHandle stream) override {
    return status_of(cudaStreamDestroy(stream));
  }
  Status capture_of(StreamHandle stream, CaptureId& capture) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, &capture);
    if (status != cudaStreamCaptureStatusActive) capture = kNoCapture;
    return status_of(
        status == cudaStreamCaptureStatusInvalidated ? cudaErrorStreamCaptureInvalidated : error);
  }
  Status give_to_graph(StreamHandle stream, std::shared_ptr<void> token) override {
    using Token = std::shared_ptr<void>;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaGraph_t graph = nullptr;
    cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph);
    if (error != cudaSuccess) return status_of(error);
    auto held = std::make_unique<Token>(std::move(token));
    cudaUserObject_t object = nullptr;
    error = cudaUserObjectCreate(
        &object, held.get(), [](void* owned) { delete static_cast<Token*>(owned); }, 1,
        cudaUserObjectNoDestructorSync);
    if (error != cudaSuccess) return status_of(error);
    std::ignore = held.release();
    return status_of(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  }

  Status create_event(EventHandle& event, bool is_timed) override {
    return status_of(
        cudaEventCreateWithFlags(&event, is_timed ? cudaEventDefault : cudaEventDisableTiming));
  }
  Status destroy_event(EventHandle event) override { return status_of(cudaEventDestroy(event)); }
  Status record(EventHandle event, StreamHandle stream) override {
    return status_of(cudaEventRecord(event, stream));
  }
  Status record_all(EventHandle event) override {
    static const auto get_context = driver_function<CUcontext*>("cuCtxGetCurrent");
    static const auto record_context = driver_function<CUcontext, CUevent>("cuCtxRecordEvent");
    if (get_context == nullptr || record_context == nullptr) return Status::kInsufficientDriver;
    CUcontext context = nullptr;
    const CUresult found = get_context(&context);
    // The driver and the runtime number their errors alike.
    return static_cast<Status>(found == CUDA_SUCCESS ? record_context(context, event) : found);
  }
  Status wait(StreamHandle stream, EventHandle event) override {
    return status_of(cudaStreamWaitEvent(stream, event, 0));
  }
  Status query(EventHandle event) override { return outside_captures(cudaEventQuery, event); }
  Status elapsed(float& milliseconds, EventHandle from, EventHandle to) override {
    return outside_captures(cudaEventElapsedTime, &milliseconds, from, to);
  }

  Status synchronize() override { return outside_captures(cudaDeviceSynchronize); }
  Status allocate(void*& data, std::size_t size) override {
    return outside_captures(cudaMalloc, &data, size);
  }
  Status free(void* data) override { return outside_captures(cudaFree, data); }
  Status allocate_pinned(void*& data, std::size_t size) override {
    return outside_captures(cudaHostAlloc, &data, size, cudaHostAllocDefault);
  }
  Status free_pinned(void* data) override { return outside_captures(cudaFreeHost, data); }

  Status allocate_async(void*& data, std::size_t size, StreamHandle stream) override {
    return outside_captures(cudaMallocAsync, &data, size, stream);
  }
  Status free_async(void* data, StreamHandle stream) override {
    return outside_captures(cudaFreeAsync, data, stream);
  }
  Status clear(void* data, std::size_t size, StreamHandle stream) override {
    return status_of(cudaMemsetAsync(data, 0, size, stream));
  }
  Status copy(void* to, const void* from, std::size_t size, StreamHandle stream) override {
    return status_of(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream));
  }
  Status convert(const ConvertBatch& batch, StreamHandle stream) override {
    return launch(convert_kernel(batch.conversion), batch, stream);
  }
  Status copy_strided(const StridedCopy& copy, StreamHandle stream) override {
    return launch(strided_kernel(), copy, stream);
  }
};

}  // namespace

Api& load_api() {
  // Never destroyed: the runtime's last calls come from an exit handler.
  static auto* const api = new CudaApi;
  return *api;
}

}  // namespace roundel::gpu
