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

  /// A scope guard that makes the device current, and then restores the thread's own.
  class Scope {
   public:
    explicit Scope(const Device& device)
        : device_(&device), before_(device.api_->current_device()) {
      if (before_ != device.ordinal_) status_ = device.api_->set_device(device.ordinal_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    // A thread that had no device keeps this one: switching to 0 would create a context there.
    ~Scope() {
      if (before_ && *before_ != device_->ordinal_) device_->api_->set_device(*before_);
    }

    [[nodiscard]] Status status() const { return status_; }

   private:
    const Device* device_;
    std::optional<int> before_;
    Status status_ = Status::kSuccess;
  };

  /// Calls a method of Api in a Scope.
  template <typename Function, typename... Arguments>
  // NOLINTNEXTLINE(modernize-use-nodiscard): a destructor can do nothing about a failure
  Status attempt(Function function, Arguments&&... arguments) const {
    const Scope scope(*this);
    if (scope.status() != Status::kSuccess) return scope.status();
    return (api_->*function)(std::forward<Arguments>(arguments)...);
  }

  /// Like attempt(), but throws if the call fails.
  template <typename Function, typename... Arguments>
  void call(Function function, Arguments&&... arguments) const {
    check(attempt(function, std::forward<Arguments>(arguments)...));
  }

  /// Throws CollectiveError, with the cause and the fix, for any status but success.
  void check(Status status) const;

  /// Freeing the result of any of these can synchronise the whole device.
  [[nodiscard]] std::shared_ptr<std::byte> allocate_fusion_buffer(std::size_t size) const;
  [[nodiscard]] std::shared_ptr<std::byte> allocate_pinned(std::size_t size) const;
  /// Calls ncclMemAlloc, whose memory an NVSwitch can use directly. Returns null if NCCL lacks that
  /// or fails.
  [[nodiscard]] std::shared_ptr<std::byte> allocate_through_nccl(std::size_t size) const;

 private:
  Api* api_;
  int ordinal_;
};

}  // namespace roundel::gpu
