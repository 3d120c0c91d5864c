#pragma once

#include "runtime/execution/workspace.hpp"

namespace roundel {

/// The workspace of GPU tensors, whose copies are enqueued on one stream.
class DeviceWorkspace final : public Workspace {
 public:
  explicit DeviceWorkspace(gpu::Stream stream) : stream_(std::move(stream)) {}

  [[nodiscard]] bool holds(const Operand& operand) const override {
    return operand.device != kHost;
  }

  void begin(Operation& operation) override { operation.stream_sync->begin(stream_); }
  void end(Operation& operation) override { operation.stream_sync->end(stream_); }

  std::shared_ptr<std::byte> allocate_scratch(std::size_t size) override {
    return stream_.borrow(size);
  }
  std::byte* memory_for_result(Operation& operation) override {
    return operation.stream_sync->result();
  }

  void copy(const TensorView& from, const TensorView& to) override { stream_.copy(from, to); }
  void copy(const ByteList& from, const ByteList& to) override { stream_.copy(from, to); }

 private:
  gpu::Stream stream_;
};

}  // namespace roundel
