#include "bindings/native/pending.hpp"

#include <nanobind/stl/vector.h>

#include <list>

#include "runtime/instance.hpp"

namespace roundel::python {
namespace {

struct Dropped {
  std::shared_ptr<Operation> operation;
  Keepalive keepalive;
};

// The GIL guards this. It is never destroyed, since that would come after the interpreter's end.
std::list<Dropped>& dropped() {
  static auto* const list = new std::list<Dropped>;
  return *list;
}

}  // namespace

WaitOptions interruptible(GiveWay give_way) {
  const auto run_signal_handlers = [] {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  return {run_signal_handlers, give_way};
}

Pending::Pending(Ticket ticket, Keepalive keepalive)
    : ticket_(std::move(ticket)), keepalive_(std::move(keepalive)) {}

Pending::~Pending() {
  if (ticket_.operation && !done()) dropped().push_back({ticket_.operation, std::move(keepalive_)});
}

bool Pending::wait(GiveWay give_way) {
  if (done()) return ticket_.wait();
  instance::refuse_forked_child();
  const nb::gil_scoped_release no_gil;
  return ticket_.wait(interruptible(give_way));
}

nb::tuple Pending::result() const {
  const Operation& operation = *ticket_.operation;
  if (!done() || operation.result.shape.empty()) throw UsageError("the operation has no result");
  const Result& result = operation.result;
  const std::size_t size =
      count_of(result.shape) * size_of(operation.request.operands.front().input.dtype);
  const nb::capsule owner(
      new std::shared_ptr<Operation>(ticket_.operation),
      [](void* held) noexcept { delete static_cast<std::shared_ptr<Operation>*>(held); });
  const nb::ndarray<nb::memview, std::uint8_t> bytes(result.data.data(), {size}, owner);
  return nb::make_tuple(bytes, result.shape, result.rows_from);
}

void Pending::release_dropped() {
  // Moved out first: releasing a tensor can run Python code that drops more.
  std::list<Dropped> ended;
  for (auto next = dropped().begin(); next != dropped().end();) {
    const auto entry = next++;
    if (entry->operation->completion.done()) ended.splice(ended.end(), dropped(), entry);
  }
}

}  // namespace roundel::python
