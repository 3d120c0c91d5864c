// A persistent operation: a request that is checked and described once, and then started many
// times, as with MPI_Allreduce_init.
#pragma once

#include "runtime/engine/process_set_worker.hpp"

namespace roundel {

/// What Runtime::prepare() returns and Runtime::start() takes. It does not keep the runtime alive.
/// One thread at a time.
class PreparedOperation {
 public:
  /// Whether it has been prepared, in a process set that is still open.
  [[nodiscard]] bool is_open() const {
    const std::shared_ptr<ProcessSetWorker> worker = worker_.lock();
    return worker && !worker->closed().done();
  }
  /// Whether the last start has ended, so that another can follow. It needs is_open().
  [[nodiscard]] bool is_idle() const { return operation_->completion.done(); }
  [[nodiscard]] const Request& request() const { return operation_->request; }

  /// Makes later starts work in place on `tensor`, instead of on operand `index`. Returns false if
  /// the two differ in more than their address. It needs is_idle().
  bool rebind(std::size_t index, const TensorView& tensor, int device);

 private:
  friend class Runtime;
  friend class CapturedGraph;

  /// Replaces the operation with a copy, if its last start was on a GPU. The NcclWatch may still be
  /// watching the original, which must therefore not change.
  void leave_last_start_to_gpu();

  std::weak_ptr<ProcessSetWorker> worker_;
  std::shared_ptr<Operation> operation_;
  bool has_moved_ = false;  // whether an address has changed since the request was checked
};

}  // namespace roundel
