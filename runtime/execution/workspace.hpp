// Workspaces: how an Executor allocates and copies memory, on the host or on the GPU.
#pragma once

#include "ops/byte_list.hpp"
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
};

}  // namespace roundel
