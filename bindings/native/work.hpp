// The handle that Python gets for an operation in flight.
#pragma once

#include "bindings/native/tensor_import.hpp"
#include "runtime/api/runtime.hpp"

namespace roundel::python {

/// Options for a wait that runs without the GIL and still answers Ctrl-C.
WaitOptions interruptible(Defer defer = Defer::kNever);

/// Lets another thread end a PyWork::wait_for_any(). Once it has rung, it stays rung.
struct Alarm {
  void ring();

  std::atomic<bool> has_rung{false};
};

/// A Work, with the Python objects that own its tensors. Python knows it as _core.Work. Every
/// method needs the GIL. If it is destroyed while its tensors may be in use, as after Ctrl-C, they
/// stay alive until release_dropped() finds them idle.
class PyWork {
 public:
  PyWork(Work work, Keepalive keepalive);
  PyWork(PyWork&&) = default;
  ~PyWork();

  [[nodiscard]] bool done() const { return work_.done(); }
  /// See Work::wait(). For GPU tensors, it makes the current stream wait for the operation.
  bool wait(Defer defer);
  /// Returns once one of `works` has ended, `seconds` have passed, or the alarm has rung. The
  /// caller must still call wait() to see errors and to order streams. With `blocks_program`, the
  /// watchdog counts this thread as waiting for the first of `works`.
  static void wait_for_any(const std::vector<const PyWork*>& works, double seconds,
                           const Alarm* alarm, bool blocks_program);
  [[nodiscard]] bool is_on_gpu() const { return work_.operation->stream_sync != nullptr; }
  [[nodiscard]] bool is_refused() const { return done() && work_.operation->is_refused; }
  /// For an operation that has succeeded: the members that had called join(), the sender of a
  /// received message, and the result of a join.
  [[nodiscard]] std::vector<int> absent_ranks() const;
  [[nodiscard]] int source() const { return work_.operation->source; }
  [[nodiscard]] int last_to_join() const { return work_.operation->last_to_join; }

  /// The result that the runtime has allocated for an allgather, alltoall or reducescatter without
  /// outputs. Throws UsageError unless the operation has succeeded.
  [[nodiscard]] const OperationResult& result() const;
  [[nodiscard]] nb::ndarray<nb::memview, std::uint8_t> host_result() const;
  /// The host result as a DLPack capsule, with its shape and dtype.
  [[nodiscard]] nb::ndarray<> host_result_as_dlpack(bool bool_as_bytes) const;
  /// Copies a GPU result into a tensor that the framework has allocated, since its allocator tracks
  /// the use of streams only for its own memory.
  void move_gpu_result_to(nb::handle tensor) const;

  /// Releases the tensors of dropped operations that no longer use them.
  static void release_dropped();

 private:
  [[nodiscard]] nb::capsule owner_of_host_result() const;

  Work work_;
  Keepalive keepalive_;
  /// Whether the submitter's stream has been made to wait for the operation. The operation is then
  /// ordered like any kernel of that stream, so a caching allocator may reuse its tensors there at
  /// once.
  bool is_ordered_ = false;
};

}  // namespace roundel::python
