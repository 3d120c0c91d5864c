// An operation in flight, as Python holds it.
#pragma once

#include "bindings/native/tensor_import.hpp"
#include "runtime/runtime.hpp"

namespace roundel::python {

/// Options for a wait that runs without the GIL and still answers Ctrl-C.
WaitOptions interruptible(GiveWay give_way = GiveWay::kNever);

/// Needs the GIL. If it is dropped before the operation ends, as after Ctrl-C, the tensors stay
/// alive until then.
class Pending {
 public:
  Pending(Ticket ticket, Keepalive keepalive);
  Pending(Pending&&) = default;
  ~Pending();

  [[nodiscard]] bool done() const { return ticket_.done(); }
  /// See Ticket::wait().
  bool wait(GiveWay give_way);
  /// Of an allgather, alltoall or reducescatter that has succeeded: its bytes, its shape, and the
  /// rows from each member.
  [[nodiscard]] nb::tuple result() const;

  /// Lets go of the tensors of dropped operations that have since ended.
  static void release_dropped();

 private:
  Ticket ticket_;
  Keepalive keepalive_;
};

}  // namespace roundel::python
