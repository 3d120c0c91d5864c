#include "bindings/native/work.hpp"

#include <list>

#include "bindings/native/streams.hpp"
#include "bindings/native/threads.hpp"
#include "runtime/api/instance.hpp"

namespace roundel::python {
namespace {

/// An operation whose PyWork was destroyed while its tensors might still be in use.
struct Dropped {
  [[nodiscard]] bool is_in_use() const {
    return !operation->completion.done() ||
           (operation->stream_sync && operation->stream_sync->is_in_use());
  }

  std::shared_ptr<Operation> operation;
  Keepalive keepalive;
};

// The GIL guards this. It is never destroyed, since that would come after the interpreter's end.
std::list<Dropped>& dropped() {
  static auto* const list = new std::list<Dropped>;
  return *list;
}

}  // namespace

WaitOptions interruptible(Defer defer) {
  const auto run_signal_handlers = [] {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  return {run_signal_handlers, defer, locate_caller};
}

PyWork::PyWork(Work work, Keepalive keepalive)
    : work_(std::move(work)), keepalive_(std::move(keepalive)) {}

PyWork::~PyWork() {
  if (!work_.operation) return;
  // A forked child keeps the operation too: destroying its events would call CUDA.
  if (!done() || (is_on_gpu() && (!is_ordered_ || instance::is_forked_child()))) {
    dropped().push_back({work_.operation, std::move(keepalive_)});
  }
}

bool PyWork::wait(Defer defer) {
  if (!done() || is_on_gpu()) instance::refuse_forked_child();
  if (!done()) {
    classify_this_thread();
    const nb::gil_scoped_release no_gil;
    if (!work_.wait(interruptible(defer))) return false;
  }
  work_.wait();
  if (const StreamSync* stream_sync = work_.operation->stream_sync.get()) {
    const gpu::StreamHandle consumer = current_stream(stream_sync->origin().device().ordinal());
    const trace::StepMeter::Blocked on_the_device(work_.runtime->tracer().meter());
    stream_sync->make_stream_wait(consumer);
    is_ordered_ = is_ordered_ || consumer == stream_sync->origin().handle();
  }
  return true;
}

void PyWork::wait_for_any(const std::vector<const PyWork*>& works, double seconds,
                          const Alarm* alarm, bool blocks_program) {
  instance::refuse_forked_child();
  classify_this_thread();
  WaitOptions options = interruptible();
  options.or_until = [&, start = Clock::now()] {
    return (alarm != nullptr && alarm->has_rung) || std::ranges::any_of(works, &PyWork::done) ||
           Clock::now() - start >= std::chrono::duration<double>(seconds);
  };
  if (!blocks_program) {
    options.blocks_after = std::chrono::years(100);
    options.locate = nullptr;
  }
  const nb::gil_scoped_release no_gil;
  works.at(0)->work_.wait_for_end(options);
}

void Alarm::ring() {
  has_rung = true;
  if (instance::is_running() && !instance::is_forked_child()) instance::get()->wake();
}

std::vector<int> PyWork::absent_ranks() const { return work_.operation->absent.list(); }

const OperationResult& PyWork::result() const {
  const OperationResult& result = work_.operation->result;
  if (!done() || !work_.operation->completion.error().empty() || result.shape.empty())
    throw UsageError("the operation has no result");
  return result;
}

nb::capsule PyWork::owner_of_host_result() const {
  if (is_on_gpu()) throw UsageError("the result is on the GPU");
  using Memory = std::shared_ptr<std::byte>;
  return {new Memory(result().data),
          [](void* held) noexcept { delete static_cast<Memory*>(held); }};
}

nb::ndarray<nb::memview, std::uint8_t> PyWork::host_result() const {
  return {result().data.get(), {result().size}, owner_of_host_result()};
}

nb::ndarray<> PyWork::host_result_as_dlpack(bool bool_as_bytes) const {
  const std::vector<std::size_t> shape(result().shape.begin(), result().shape.end());
  const DType dtype = work_.operation->request.operands.front().input.dtype;
  return {result().data.get(),
          shape.size(),
          shape.data(),
          owner_of_host_result(),
          nullptr,
          dlpack_type_of(bool_as_bytes && dtype == DType::kBool ? DType::kUInt8 : dtype),
          nb::device::cpu::value};
}

void PyWork::move_gpu_result_to(nb::handle tensor) const {
  const Operand& source = work_.operation->request.operands.front();
  Keepalive keepalive;
  const TensorView view = import_on(source.device, tensor, keepalive);
  if (!is_on_gpu() || view.shape != result().shape || view.dtype != source.input.dtype ||
      !is_row_major(view)) {
    throw UsageError(
        "the tensor cannot hold this result: it must be contiguous, and have the result's shape, "
        "dtype and device");
  }
  work_.operation->stream_sync->take_result(view.data, current_stream(source.device));
}

void PyWork::release_dropped() {
  if (dropped().empty() || instance::is_forked_child()) return;
  // Moved out first: releasing a tensor can run Python code that drops more.
  std::list<Dropped> ended;
  for (auto next = dropped().begin(); next != dropped().end();) {
    const auto entry = next++;
    if (!entry->is_in_use()) ended.splice(ended.end(), dropped(), entry);
  }
}

}  // namespace roundel::python
