// An operation in flight, as Python holds it.
#pragma once

#include "bindings/native/tensor_import.hpp"
#include "runtime/api/runtime.hpp"

namespace roundel::python {

/// Options for a wait that runs without the GIL and still answers Ctrl-C.
WaitOptions interruptible(Defer defer = Defer::kNever);

/// Needs the GIL. If it is dropped while its tensors may be in use, as after Ctrl-C, they stay
/// alive until they are not.
class Pending {
 public:
  Pending(Work work, Keepalive keepalive);
  Pending(Pending&&) = default;
  ~Pending();

  [[nodiscard]] bool done() const { return work_.done(); }
  /// See Ticket::wait(). It makes the current stream wait for the work on GPU tensors.
  bool wait(Defer defer);
  [[nodiscard]] bool is_on_gpu() const { return work_.operation->stream_sync != nullptr; }
  [[nodiscard]] bool is_refused() const { return done() && work_.operation->is_refused; }
  /// These two are for an operation that has succeeded.
  [[nodiscard]] std::vector<int> absent_ranks() const;
  [[nodiscard]] int last_to_join() const { return work_.operation->last_to_join; }

  /// These are for an allgather, alltoall or reducescatter that has succeeded.
  [[nodiscard]] const Result& result() const;
  [[nodiscard]] nb::ndarray<nb::memview, std::uint8_t> host_result() const;
  /// The same with its shape and type, as a capsule.
  [[nodiscard]] nb::ndarray<> host_result_as_dlpack(bool bool_as_bytes) const;
  /// A copy, since only memory of the framework's own follows its rules between streams.
  void move_gpu_result_to(nb::handle tensor) const;

  /// Lets go of the tensors of dropped operations that no longer use them.
  static void release_dropped();

 private:
  [[nodiscard]] nb::capsule owner_of_host_result() const;

  Work work_;
  Keepalive keepalive_;
  /// The submitter's stream now waits for the work, which makes it just another of its kernels: a
  /// caching allocator may reuse the tensors on that stream at once.
  bool is_ordered_ = false;
};

}  // namespace roundel::python
