// Turns agreed operations into calls of a back end.
#pragma once

#include <functional>

#include "ops/backend.hpp"
#include "runtime/fusion.hpp"
#include "runtime/operation.hpp"

namespace roundel {

/// Serves one process set. Backend's threading rule applies.
class Executor {
 public:
  using OnDone = std::function<void(Operation&)>;

  /// `ranks` are the set's members, sorted, and must outlive this.
  Executor(Backend& backend, std::span<const int> ranks, int rank, std::size_t fusion_threshold,
           OnDone on_done);

  /// Every member passes the same operations in the same order.
  Task run(std::span<Operation* const> operations);

 private:
  struct Origin {
    Operation* operation;
    const Operand* operand;  // null for an operation that has none
  };

  void list_parts(std::span<Operation* const> operations);
  Task run_elementwise(const Batch& batch);
  Task run_by_rows(Operation& operation, const Part& part);
  [[nodiscard]] std::size_t member_of(int rank) const;

  Backend* backend_;
  std::span<const int> ranks_;
  std::size_t me_;
  std::size_t fusion_threshold_;
  OnDone on_done_;
  std::vector<Part> parts_;
  std::vector<Origin> origins_;  // by part
};

}  // namespace roundel
