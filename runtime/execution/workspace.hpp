// What an Executor needs of the memory that tensors are in, besides a back end.
#pragma once

#include "ops/byte_list.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// Calls take effect in order with those of the back end, though perhaps after they return.
/// One thread at a time.
class Workspace {
 public:
  virtual ~Workspace() = default;

  [[nodiscard]] virtual bool holds(const Operand& operand) const = 0;

  /// Before each use of the operation's tensors, and once after the last.
  virtual void begin(Operation& operation) = 0;
  virtual void end(Operation& operation) = 0;

  virtual std::shared_ptr<std::byte> allocate_scratch(std::size_t size) = 0;
  virtual std::byte* memory_for_result(Operation& operation) = 0;

  virtual void copy(const TensorView& from, const TensorView& to) = 0;
  virtual void copy(const ByteList& from, const ByteList& to) = 0;
};

}  // namespace roundel
