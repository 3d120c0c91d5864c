#include "ops/nccl/device.hpp"

#include <fmt/format.h>

namespace roundel::gpu {
namespace {

// CUDA 13 compiles for nothing older.
constexpr int kOldestArchitectureOfCuda13 = 75;

std::string explain_driver(const Versions& versions) {
  if (versions.driver == 0) {
    return "no NVIDIA driver is loaded; see whether nvidia-smi works here, and start a container "
           "with its GPUs (--gpus all, or --nv)";
  }
  return fmt::format(
      "the NVIDIA driver is too old: it supports CUDA {}, and Roundel was built with CUDA {}. "
      "Update the driver (CUDA 12 needs 525, and CUDA 13 needs 580), or build Roundel with the "
      "nvcc of CUDA {}",
      version_text(versions.driver), version_text(versions.toolkit), versions.driver / 1000);
}

std::string explain_architecture(const Versions& versions, const DeviceInfo& info) {
  return fmt::format(
      "Roundel has no kernel for the {} (architecture {}); it was built for {}. Build it again "
      "with: pip install --force-reinstall --no-deps . "
      "--config-settings=setup-args=-Dgpu_architectures={}{}",
      info.name, info.architecture, versions.architectures, info.architecture,
      info.architecture < kOldestArchitectureOfCuda13 ? ", with the nvcc of CUDA 12" : "");
}

}  // namespace

std::string version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int count_devices(Api& api) {
  int count = 0;
  switch (const Status status = api.count_devices(count)) {
    case Status::kSuccess: return count;
    case Status::kNoDevice: return 0;
    case Status::kStubLibrary:
      throw CollectiveError(
          "the libcuda.so.1 that was loaded is the toolkit's stub and not the NVIDIA driver; take "
          "its stubs folder out of LD_LIBRARY_PATH");
    case Status::kInsufficientDriver: throw CollectiveError(explain_driver(api.versions()));
    default: throw CollectiveError("CUDA cannot start: " + api.describe(status));
  }
}

DeviceInfo Device::info() const {
  DeviceInfo info;
  api_->describe_device(ordinal_, info);
  return info;
}

void Device::check(Status status) const {
  switch (status) {
    case Status::kSuccess: return;
    case Status::kInvalidDeviceFunction:
    case Status::kNoKernelImage:
    case Status::kUnsupportedPtx:
      throw CollectiveError(explain_architecture(api_->versions(), info()));
    case Status::kDeviceUnavailable:
      throw CollectiveError(
          fmt::format("cuda:{} is in exclusive mode and another process is using it; start at most "
                      "one rank for each free GPU of the host",
                      ordinal_));
    default:
      throw CollectiveError(
          fmt::format("CUDA failed on cuda:{}: {}", ordinal_, api_->describe(status)));
  }
}

std::shared_ptr<std::byte> Device::allocate_fusion_buffer(std::size_t size) const {
  void* data = nullptr;
  const Status status = attempt(&Api::allocate, data, size);
  if (status == Status::kOutOfMemory) {
    throw CollectiveError(fmt::format(
        "cuda:{} has no room for the fusion buffer of {} bytes; set ROUNDEL_GPU_BUFFER_SIZE lower, "
        "or free some GPU memory, for example with torch.cuda.empty_cache()",
        ordinal_, size));
  }
  check(status);
  return {static_cast<std::byte*>(data),
          [device = *this](std::byte* owned) { device.attempt(&Api::free, owned); }};
}

std::shared_ptr<std::byte> Device::allocate_pinned(std::size_t size) const {
  void* data = nullptr;
  const Status status = attempt(&Api::allocate_pinned, data, size);
  if (status == Status::kOutOfMemory) {
    throw CollectiveError(
        fmt::format("cannot allocate {} bytes of pinned host memory for copying GPU tensors "
                    "through the host. Free some host memory, or avoid the copy by installing NCCL "
                    "and giving each rank its own GPU",
                    size));
  }
  check(status);
  return {static_cast<std::byte*>(data),
          [device = *this](std::byte* owned) { device.attempt(&Api::free_pinned, owned); }};
}

std::shared_ptr<std::byte> Device::allocate_through_nccl(std::size_t size) const {
  const nccl::Table& table = api_->nccl().table;
  if (table.mem_alloc == nullptr || table.mem_free == nullptr) return nullptr;
  const Scope scope(*this);
  check(scope.status());
  void* data = nullptr;
  if (table.mem_alloc(&data, size) != nccl::Result::kSuccess) return nullptr;
  return {static_cast<std::byte*>(data), [device = *this, &table](std::byte* owned) {
            const Scope freeing(device);
            // Unlike cudaFree, NCCL unmaps at once. After an abort, kernels may be yet to run.
            device.api().synchronize();
            table.mem_free(owned);
          }};
}

}  // namespace roundel::gpu
