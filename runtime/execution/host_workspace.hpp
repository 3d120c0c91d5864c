#pragma once

#include <functional>

#include "ops/buffer_pool.hpp"
#include "ops/cpu/strided_copy.hpp"
#include "runtime/execution/workspace.hpp"

namespace roundel {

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

}  // namespace roundel
