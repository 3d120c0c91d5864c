// Workspaces: how an Executor allocates and copies memory, on the host or on the GPU.
#pragma once

#include <functional>

#include "ops/buffer_pool.hpp"
#include "ops/byte_list.hpp"
#include "ops/cpu/strided_copy.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// The memory that an Executor's tensors are in. Its calls take effect in order with those of the
/// back end, though on a GPU that may be after they return. One thread at a time.
class Workspace {
 public:
  virtual ~Workspace() = default;

  /// Whether the tensor is in this memory.
  [[nodiscard]] virtual bool holds(const Operand& operand) const = 0;

  /// begin() is called before each use of the operation's tensors, and end() once after the last.
  virtual void begin(Operation& operation) = 0;
  virtual void end(Operation& operation) = 0;

  virtual std::shared_ptr<std::byte> allocate_scratch(std::size_t size) = 0;
  virtual std::byte* memory_for_result(Operation& operation) = 0;

  virtual void copy(const TensorView& from, const TensorView& to) = 0;
  virtual void copy(const ByteList& from, const ByteList& to) = 0;
  /// The same, for copies that must come after the back end's last call and not before its next.
  virtual void write_back(const TensorView& from, const TensorView& to) { copy(from, to); }
  virtual void write_back(const ByteList& from, const ByteList& to) { copy(from, to); }
};

/// Temporary memory for a row-major copy of a tensor that a back end cannot address as plain bytes.
struct RowMajorCopy {
  RowMajorCopy(Workspace& workspace, const TensorView& model)
      : memory(workspace.allocate_scratch(bytes_of(model))),
        view(row_major_at(memory.get(), model)) {}

  std::shared_ptr<std::byte> memory;
  TensorView view;
};

/// Whether an operand is sent from, and received into, its own memory in the order that it has
/// there. The operation's request must be one that keeps_shapes().
inline bool travels_as_it_lies(const Operation& operation, const Operand& operand) {
  return travels_in_memory_order(operand) &&
         (!operation.needs_row_major || is_row_major(operand.input));
}

/// The workspace of tensors in host memory. It calls `on_done` as each operation ends.
class HostWorkspace final : public Workspace {
 public:
  using OnDone = std::function<void(Operation&)>;

  HostWorkspace(BufferPool& pool, OnDone on_done) : pool_(&pool), on_done_(std::move(on_done)) {}

  [[nodiscard]] bool holds(const Operand& operand) const override {
    return operand.device == kHost;
  }

  void begin(Operation& /*operation*/) override {}
  void end(Operation& operation) override { on_done_(operation); }

  std::shared_ptr<std::byte> allocate_scratch(std::size_t size) override {
    return pool_->lend(size);
  }
  std::byte* memory_for_result(Operation& operation) override {
    operation.result.data = pool_->lend(operation.result.size);
    return operation.result.data.get();
  }

  void copy(const TensorView& from, const TensorView& to) override { cpu::strided_copy(from, to); }
  void copy(const ByteList& from, const ByteList& to) override { from.copy_to(to, 0, from.size()); }

 private:
  BufferPool* pool_;
  OnDone on_done_;
};

/// The workspace of GPU tensors, whose copies are enqueued on one stream.
class DeviceWorkspace final : public Workspace {
 public:
  explicit DeviceWorkspace(gpu::Stream stream) : stream_(std::move(stream)) {}

  [[nodiscard]] bool holds(const Operand& operand) const override {
    return operand.device != kHost;
  }

  void begin(Operation& operation) override { stream_.wait(operation.stream_sync->begin()); }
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
