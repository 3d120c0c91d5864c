#include "bindings/native/reducer/reducer.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/native/streams.hpp"
#include "bindings/native/threads.hpp"
#include "runtime/api/instance.hpp"

namespace roundel::python {
namespace {

// Autograd numbers its passes for the whole process, so shutdown() need not reset this. The GIL
// guards it.
reducer::UnevenPass uneven_pass;

PyParameter& in_python(reducer::Parameter& parameter) {
  return static_cast<PyParameter&>(parameter);
}

nb::list watches_of(std::span<const reducer::Entry> entries) {
  nb::list watches;
  for (const reducer::Entry& entry : entries)
    watches.append(nb::find(&in_python(*entry.parameter)));
  return watches;
}

/// Locks the mutex, and releases the GIL while it waits, since the holder may need the GIL.
std::unique_lock<std::mutex> lock_with_gil(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock) return lock;
  const nb::gil_scoped_release no_gil;
  lock.lock();
  return lock;
}

}  // namespace

EndOfTask::~EndOfTask() {
  if (!reducer_) return;
  --queued;
  const nb::error_scope keep_the_programs_error;
  try {
    nb::cast<PyReducer&>(reducer_).drop_task();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The job is over or memory has run out, and the next call will say so.
  }
}

void EndOfTask::operator()() {
  const nb::object reducer = std::exchange(reducer_, {});
  if (!reducer) return;
  --queued;
  nb::cast<PyReducer&>(reducer).end_task();
}

PyReducer::PyReducer(const Request& buckets)
    : GradientExchange(instance::usable, buckets),
      machine_(instance::usable()->member_of(buckets.process_set), buckets.op, *this, *this,
               uneven_pass) {}

PyReducer* PyReducer::owner_of(const PyParameter& parameter) {
  if (parameter.owner == nullptr) return nullptr;
  return &static_cast<PyReducer&>(parameter.owner->optimizer());
}

// Autograd's events

void PyReducer::before_accumulation(PyParameter& parameter) {
  PyReducer* const self = owner_of(parameter);
  if (self == nullptr) return;
  const nb::object alive = nb::borrow(self->self_);
  const auto lock = lock_with_gil(self->hook_mutex_);
  self->run([&] { self->machine_.make_way_for(parameter); });
  self->machine_.before_accumulation(parameter);
}

void PyReducer::after_accumulation(PyParameter& parameter) {
  const std::int64_t task = autograd().task();
  if (parameter.listener && std::exchange(parameter.listener->last_task, task) != task) {
    autograd().call_uncompiled(parameter.listener->call, "__call__");  // it may change the owner
  }
  PyReducer* const self = owner_of(parameter);
  if (self == nullptr) return;
  const nb::object alive = nb::borrow(self->self_);
  const auto lock = lock_with_gil(self->hook_mutex_);
  if (std::find(self->tasks_.begin(), self->tasks_.end(), task) == self->tasks_.end()) {
    if (self->tasks_.empty()) self->stream_.reset();
    self->machine_.enter_pass(parameter);
    self->await_end_of_task();
  }
  if (parameter.owner != &self->machine_) return;
  if (parameter.gpu != kHost && self->machine_.overlaps()) self->follow_stream(parameter.gpu);
  self->machine_.after_accumulation(parameter);
}

void PyReducer::await_end_of_task() {
  const std::int64_t task = autograd().task();
  if (std::find(tasks_.begin(), tasks_.end(), task) != tasks_.end()) return;
  tasks_.push_back(task);
  autograd().queue_callback(EndOfTask(nb::borrow(self_)));
}

void PyReducer::end_task() {
  if (const nb::object outer = autograd().current_node(); !outer.is_none()) {
    // This pass was nested in a node of another, as reentrant checkpointing runs them.
    outer.attr("register_hook")(nb::cpp_function([self = nb::borrow(self_)](const nb::args&) {
      nb::cast<PyReducer&>(self).await_end_of_task();
    }));
    return;
  }
  tasks_.clear();
  ++ended_passes;
  try {
    if (!machine_.end_pass()) return;
  } catch (...) {
    machine_.fail_pass();
    throw;
  }
  const auto finish = [this, alive = nb::borrow(self_)] {
    run([this] { machine_.finish_pass(); });
  };
  if (EndOfTask::queued == 0) return finish();
  // Queued behind the other optimizers' callbacks, so that all of them send before any of them
  // waits.
  autograd().queue_callback(nb::cpp_function(finish));
}

void PyReducer::drop_task() {
  tasks_.clear();
  machine_.fail_pass();
}

// A bucket waits only for the stream that is current when it is sent. So when autograd switches
// streams, the new one must wait for the one before.
void PyReducer::follow_stream(int gpu) {
  const auto stream = nb::cast<std::uintptr_t>(autograd().compat.attr("stream_address")(gpu));
  if (stream_ != stream) call_python(this, "enter_stream", gpu, stream_.has_value());
  stream_ = stream;
}

void PyReducer::settle() {
  instance::usable()->lead_from_this_thread();
  tasks_.clear();
  run([this] { machine_.settle(); });
}

void PyReducer::finish_for_step(bool trusts_replaced) {
  settle();
  reducer::StepRequest request{.trusts_replaced = trusts_replaced};
  const std::optional<std::int64_t> rates = outline_->hash_of_plain_rates();
  request.rates = rates ? *rates : nb::cast<std::int64_t>(call_python(this, "hash_of_rates"));
  if (!nb::getattr(current_session(), autograd().batch).is_none()) {
    request.batch = nb::cast<std::optional<std::int64_t>>(call_python(this, "hash_of_batch"));
  }
  run([&] { machine_.begin_step(request); });
  if (!machine_.checks().is_empty()) {
    call_python(this, "act_on", reducer::StepChecks(machine_.checks()));
  }
}

// The Optimizer

std::string PyReducer::name() {
  name_ = call_python(this, "name");
  return nb::cast<std::string>(name_);
}

void PyReducer::refresh() {
  if (outline_->is_stale()) call_python(this, "refresh_parameters");
}

void PyReducer::count_sync() {
  const nb::int_ one(1);
  syncs_[name_] = syncs_[name_] + one;
  const nb::object session = current_session();
  nb::setattr(session, autograd().reductions, nb::getattr(session, autograd().reductions) + one);
}

bool PyReducer::has_loss_scaler() { return nb::cast<bool>(call_python(this, "has_loss_scaler")); }

void PyReducer::warn(const std::string& message) { call_python(this, "warn", message); }

void PyReducer::measure() { call_python(this, "measure"); }

double PyReducer::growth(const reducer::Parameter* ignored) {
  const nb::object tensor =
      ignored == nullptr ? nb::none() : static_cast<const PyParameter*>(ignored)->tensor();
  return nb::cast<double>(call_python(this, "growth", tensor));
}

// The Network

void PyReducer::import_bucket(std::span<const reducer::Entry> bucket, reducer::Contents contents,
                              Keepalive& keepalive) {
  tensors_.resize(bucket.size());
  const auto import_at = [&](std::size_t at, nb::handle tensor) {
    ImportedTensor imported = import_tensor(tensor, Access::kWrite, keepalive);
    tensors_[at].input = std::move(imported.view);
    tensors_[at].device = imported.device;
  };
  bool is_plain = contents == reducer::Contents::kGradients && !needs_packing;
  for (std::size_t at = 0; is_plain && at < bucket.size(); ++at) {
    const PyParameter& parameter = in_python(*bucket[at].parameter);
    const nb::object gradient = parameter.gradient();
    is_plain =
        !parameter.is_sparse && !gradient.is_none() && !is_true(gradient, autograd().is_sparse);
    if (is_plain) import_at(at, gradient);
  }
  if (is_plain) return;
  has_packed_ = true;
  const auto packed = nb::cast<nb::list>(
      call_packer("pack", watches_of(bucket), contents == reducer::Contents::kZeros));
  for (std::size_t at = 0; at < bucket.size(); ++at) import_at(at, packed[at]);
}

void PyReducer::send_bucket(const std::shared_ptr<const reducer::Plan>& plan, std::size_t index,
                            reducer::Contents contents, bool computes_next) {
  PyWork::release_dropped();
  classify_this_thread();
  sent_.resize(plan->buckets.size());
  const auto send = [&] {
    Keepalive keepalive;
    import_bucket(plan->buckets[index], contents, keepalive);
    const auto on_gpu = std::find_if(tensors_.begin(), tensors_.end(),
                                     [](const Operand& tensor) { return tensor.device != kHost; });
    const gpu::StreamHandle stream =
        on_gpu == tensors_.end() ? nullptr : current_stream(on_gpu->device);
    Work work = start_bucket(plan, index, tensors_, computes_next, stream);
    sent_[index].emplace(std::move(work), std::move(keepalive));
  };
  try {
    return send();
  } catch (const UsageError&) {
    if (contents == reducer::Contents::kZeros) throw;
  }
  // Autograd can give two parameters views of one gradient.
  for (const reducer::Entry& entry : plan->buckets[index]) entry.parameter->abandon();
  send();
}

bool PyReducer::wait(const Work& work, Defer defer) {
  if (work.done()) return work.wait();
  classify_this_thread();
  const nb::gil_scoped_release no_gil;
  return work.wait(interruptible(defer));
}

void PyReducer::wait_for_buckets() {
  for (std::optional<PyWork>& work : sent_) {
    if (work) work->wait(Defer::kNever);
    work.reset();
  }
  if (has_packed_ && merged_vote().status.failed == 0) call_packer("unpack");
}

bool PyReducer::send_extras(std::span<reducer::Parameter* const> sparse) {
  if (sparse.empty() && !is_true(current_session(), autograd().has_buffers)) return false;
  nb::list watches;
  for (reducer::Parameter* parameter : sparse) watches.append(nb::find(&in_python(*parameter)));
  return nb::cast<bool>(call_python(this, "send_extras", watches, joined_ranks().list()));
}

bool PyReducer::wait_for_extras(Defer defer) {
  try {
    return nb::cast<bool>(call_python(this, "wait_for_extras", defer));
  } catch (const nb::python_error& error) {
    if (!error.matches(nb::module_::import_("roundel._core").attr("CollectiveError"))) throw;
    throw CollectiveError(nb::str(error.value()).c_str());
  }
}

void PyReducer::end_sync() {
  GradientExchange::end_sync();
  sent_.clear();
  if (std::exchange(has_packed_, false)) call_packer("drop");
}

}  // namespace roundel::python
