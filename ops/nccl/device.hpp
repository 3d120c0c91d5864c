// One GPU, and the error messages for what can go wrong with it.
#pragma once

#include <memory>
#include <utility>

#include "ops/nccl/api.hpp"

namespace roundel::gpu {

/// Formats a CUDA version, such as "12.4".
std::string version_text(int version);

/// How many GPUs this process can see. Throws CollectiveError if the driver cannot be used.
int count_devices(Api& api);

/// A handle to one GPU, through which calls are made with that GPU current. A plain value. Any
/// thread may call anything, whichever device it has current.
class Device {
 public:
  Device(Api& api, int ordinal) : api_(&api), ordinal_(ordinal) {}

  [[nodiscard]] Api& api() const { return *api_; }
  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] DeviceInfo info() const;

  /// Calls a method of Api with this device current, and then restores the thread's own device.
  template <typename Function, typename... Arguments>
  // NOLINTNEXTLINE(modernize-use-nodiscard): a destructor can do nothing about a failure
  Status attempt(Function function, Arguments&&... arguments) const {
    const std::optional<int> before = api_->current_device();
    Status status = before == ordinal_ ? Status::kSuccess : api_->set_device(ordinal_);
    if (status == Status::kSuccess)
      status = (api_->*function)(std::forward<Arguments>(arguments)...);
    // A thread that had no device keeps this one: switching to 0 would create a context there.
    if (before && *before != ordinal_) api_->set_device(*before);
    return status;
  }

  /// Like attempt(), but throws if the call fails.
  template <typename Function, typename... Arguments>
  void call(Function function, Arguments&&... arguments) const {
    check(attempt(function, std::forward<Arguments>(arguments)...));
  }

  /// Throws CollectiveError, with the cause and the fix, for any status but success.
  void check(Status status) const;

  /// Freeing the result of either call can synchronise the whole device.
  [[nodiscard]] std::shared_ptr<std::byte> allocate_fusion_buffer(std::size_t size) const;
  [[nodiscard]] std::shared_ptr<std::byte> allocate_pinned(std::size_t size) const;

 private:
  Api* api_;
  int ordinal_;
};

}  // namespace roundel::gpu
