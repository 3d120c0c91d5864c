// roundel._core. Its types are declared in roundel/_core.pyi.
#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings/native/compiled/call.hpp"
#include "bindings/native/compiled/tensorflow.hpp"
#include "bindings/native/compiled/xla.hpp"
#include "bindings/native/pending.hpp"
#include "bindings/native/streams.hpp"
#include "bindings/native/threads.hpp"
#include "bindings/native/trace.hpp"
#include "runtime/api/instance.hpp"

namespace roundel::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace): only "name"_a

using Labels = std::optional<std::vector<std::string>>;

/// For what users pass on: nanobind's own message would show them this module's signatures.
template <typename T>
T argument(nb::handle value, std::string_view name, std::string_view expected) {
  T result{};
  if (nb::try_cast(value, result)) return result;
  throw nb::type_error(
      fmt::format("{} must be {}, but is {}", name, expected, nb::repr(value).c_str()).c_str());
}

/// Collects a request and what keeps its tensors alive.
class Call {
 public:
  Call(Kind kind, nb::handle name, int process_set) : runtime_(instance::usable()) {
    request_.kind = kind;
    if (!name.is_none()) request_.name = argument<std::string>(name, "name", "a string");
    request_.process_set = process_set;
  }

  explicit Call(Request request) : runtime_(instance::usable()), request_(std::move(request)) {}

  Request& request() { return request_; }

  void reduce_with(nb::handle op, nb::handle prescale, nb::handle postscale) {
    const int code = argument<int>(op, "op", "Average, Sum, Adasum, Min, Max or Product");
    if (code < 0 || code > UINT8_MAX)
      throw UsageError(fmt::format("op is {}, which is no op", code));
    request_.op = static_cast<ReduceOp>(code);
    request_.prescale = argument<double>(prescale, "prescale_factor", "a number");
    request_.postscale = argument<double>(postscale, "postscale_factor", "a number");
  }

  Operand& add_input(nb::handle tensor, Access access = Access::kRead) {
    ImportedTensor input = import_tensor(tensor, access, keepalive_);
    if (input.device != kHost) gpu_ = input.device;
    return request_.operands.emplace_back(Operand{std::move(input.view), {}, {}, input.device});
  }

  /// With no outputs, the tensors are changed in place.
  void add_elementwise(const nb::list& tensors, const std::optional<nb::list>& outputs,
                       Labels labels) {
    request_.operands.reserve(tensors.size());
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      Operand& operand = add_input(tensors[index], outputs ? Access::kRead : Access::kWrite);
      if (outputs) operand.output = import_on(operand.device, (*outputs)[index], keepalive_);
      if (labels) operand.label = std::move(labels->at(index));
    }
  }

  Pending submit(bool wait_follows) {
    Pending::release_dropped();
    classify_this_thread();
    if (gpu_ != kHost) request_.stream = current_stream(gpu_);
    return {runtime_->submit(std::move(request_), wait_follows ? Then::kWait : Then::kCompute),
            std::move(keepalive_)};
  }

 private:
  std::shared_ptr<Runtime> runtime_;
  Request request_;
  Keepalive keepalive_;
  int gpu_ = kHost;
};

Pending allreduce(const nb::list& tensors, const std::optional<nb::list>& outputs, nb::handle op,
                  nb::handle prescale, nb::handle postscale, nb::handle name, int process_set,
                  bool wait_follows, Labels labels, bool is_compressed) {
  Call call(Kind::kAllreduce, name, process_set);
  call.request().allows_half_sums = is_compressed;
  call.reduce_with(op, prescale, postscale);
  call.add_elementwise(tensors, outputs, std::move(labels));
  return call.submit(wait_follows);
}

Pending broadcast(const nb::list& tensors, const std::optional<nb::list>& outputs,
                  nb::handle root_rank, nb::handle name, int process_set, bool wait_follows,
                  Labels labels) {
  Call call(Kind::kBroadcast, name, process_set);
  call.request().root = argument<int>(root_rank, "root_rank", "a rank");
  call.add_elementwise(tensors, outputs, std::move(labels));
  return call.submit(wait_follows);
}

Pending allgather(nb::handle tensor, nb::handle name, int process_set, bool wait_follows) {
  Call call(Kind::kAllgather, name, process_set);
  call.add_input(tensor);
  return call.submit(wait_follows);
}

Pending alltoall(nb::handle tensor, std::optional<std::vector<std::int64_t>> splits,
                 nb::handle name, int process_set, bool wait_follows) {
  Call call(Kind::kAlltoall, name, process_set);
  call.request().splits = std::move(splits);
  call.add_input(tensor);
  return call.submit(wait_follows);
}

Pending reducescatter(nb::handle tensor, nb::handle op, nb::handle prescale, nb::handle postscale,
                      nb::handle name, int process_set, bool wait_follows, bool is_compressed) {
  Call call(Kind::kReducescatter, name, process_set);
  call.request().allows_half_sums = is_compressed;
  call.reduce_with(op, prescale, postscale);
  call.add_input(tensor);
  return call.submit(wait_follows);
}

/// What a graph would run, run at once.
Pending start_call(const std::string& json, const nb::list& tensors,
                   const std::optional<nb::list>& outputs,
                   std::optional<std::vector<std::int64_t>> splits) {
  Request request = compiled::Call::parse(json).request;
  request.splits = std::move(splits);
  Labels labels;
  for (Operand& operand : std::exchange(request.operands, {})) {
    (labels ? *labels : labels.emplace()).push_back(std::move(operand.label));
  }
  Call call(std::move(request));
  if (is_elementwise(call.request().kind)) {
    call.add_elementwise(tensors, outputs, std::move(labels));
  } else {
    call.add_input(tensors[0]);
    if (labels) call.request().operands.front().label = labels->front();
  }
  return call.submit(true);
}

Pending barrier(int process_set) {
  return Call(Kind::kBarrier, nb::none(), process_set).submit(true);
}

Pending join(int process_set) { return Call(Kind::kJoin, nb::none(), process_set).submit(true); }

bool has_cuda() {
  try {
    gpu::load_api();
    return true;
  } catch (const CollectiveError&) {
    return false;
  }
}

int nccl_version() {
  if (!has_cuda()) return 0;
  const gpu::nccl::Library& nccl = gpu::load_api().nccl();
  return nccl.problem.empty() ? nccl.version : 0;
}

void define_errors(nb::module_& module) {
  // Under Horovod's name, which programs look for in tracebacks and logs too.
  const nb::exception<CollectiveError> collective(module, "HorovodInternalError",
                                                  PyExc_RuntimeError);
  module.attr("CollectiveError") = collective;
  // Horovod raises ValueError from rank() before init(), and its own error from a collective.
  const nb::exception<NotInitializedError> not_initialized(
      module, "NotInitializedError", nb::make_tuple(collective, nb::handle(PyExc_ValueError)));
}

void define_lifecycle(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> no_gil;
  module.def(
      "init",
      [](int threads, std::vector<int> world_ranks, std::optional<int> communicator) {
        instance::start(interruptible(), threads, {std::move(world_ranks), communicator});
      },
      "threads"_a = 0, "world_ranks"_a = std::vector<int>(), "communicator"_a = nb::none(), no_gil);
  module.def("mpi_allows_all_threads", [] {
    instance::usable();
    mpi::start();  // a lone process has not, and the caller is about to use it
    return mpi::allows_all_threads();
  });
  module.def("lead_from_this_thread", [] { instance::usable()->lead_from_this_thread(); });
  module.def("shutdown", [] {
    {
      const nb::gil_scoped_release released;
      instance::stop(interruptible());
    }
    Pending::release_dropped();
  });
  module.def("is_initialized", instance::is_running);
  module.def(
      "add_process_set",
      [](nb::handle ranks) {
        auto members = argument<std::vector<int>>(ranks, "a process set", "a list of ranks");
        const nb::gil_scoped_release released;
        return instance::usable()->add_process_set(std::move(members), interruptible());
      },
      "ranks"_a);
  module.def(
      "remove_process_set",
      [](int id) { instance::usable()->remove_process_set(id, interruptible()); }, "id"_a, no_gil);
  module.def(
      "add_group",
      [](std::vector<int> ranks, double seconds) {
        return instance::usable()->add_process_group(
            std::move(ranks), std::chrono::duration<double>(seconds), interruptible());
      },
      "ranks"_a, "seconds"_a, no_gil);
  module.def(
      "remove_group", [](int id) { instance::usable()->remove_process_group(id, interruptible()); },
      "id"_a, no_gil);
}

void define_recovery(nb::module_& module) {
  module.def("retire_this_thread", [] {
    if (!instance::is_forked_child() && instance::is_running()) {
      instance::get()->retire_this_thread();
    }
  });
  module.def("report_fatal_error", instance::report_fatal_error, "error"_a, "status"_a);
  module.def("report_preemption",
             [] { SupervisorLine(current_environment()).tell(Milestone::kPreempted); });
  module.def("have_hosts_changed",
             [] { return SupervisorLine(current_environment()).have_hosts_changed(); });
  module.def("ask_for_restart",
             [] { SupervisorLine(current_environment()).tell(Milestone::kRestarting); });
}

void define_facts(nb::module_& module) {
  module.attr("__version__") = ROUNDEL_VERSION;
  nb::class_<Placement>(module, "Placement")
      .def_ro("rank", &Placement::rank)
      .def_ro("size", &Placement::size)
      .def_ro("local_rank", &Placement::local_rank)
      .def_ro("local_size", &Placement::local_size)
      .def_ro("cross_rank", &Placement::cross_rank)
      .def_ro("cross_size", &Placement::cross_size)
      .def_ro("is_homogeneous", &Placement::is_homogeneous);
  module.def("placement", [] { return instance::get()->placement(); });
  module.def("bucket_size", [] { return instance::get()->settings().bucket_size; });
  module.def("replica_check_steps", [] { return instance::get()->settings().replica_check_steps; });
  module.def("has_cuda", has_cuda);
  module.def("nccl_version", nccl_version);
}

void define_gpu(nb::module_& module) {
  module.def("choose_gpu", [] {
    const std::shared_ptr<Runtime> runtime = instance::get();
    GpuBinding& binding = runtime->binding();
    // CUDA is unusable in a forked child.
    const int ordinal = instance::is_forked_child() ? binding.last_choice() : binding.choose();
    return ordinal == kHost ? std::nullopt : std::optional(ordinal);
  });
  module.def("uses_nccl", [] { return instance::is_running() && instance::get()->uses_nccl(); });
  module.def("make_nccl_deterministic", [] { instance::get()->make_nccl_deterministic(); });
  module.def("set_stream_source", set_stream_source, "source"_a);
}

void define_operations(nb::module_& module) {
  nb::enum_<Defer>(module, "GiveWay")
      .value("NEVER", Defer::kNever)
      .value("IN_STALEMATE", Defer::kWhenAllBlocked)
      .value("IN_DEADLOCK", Defer::kAsLastResort);
  nb::class_<Pending>(module, "Pending")
      .def("done", &Pending::done)
      .def("wait", [](Pending& pending) { pending.wait(Defer::kNever); })
      .def("wait_or_give_way", &Pending::wait, "when"_a)
      .def("result_shape", [](const Pending& pending) { return pending.result().shape; })
      .def("rows_from", [](const Pending& pending) { return pending.result().rows_from; })
      .def("is_refused", &Pending::is_refused)
      .def("absent_ranks", &Pending::absent_ranks)
      .def("last_to_join", &Pending::last_to_join)
      .def("is_on_gpu", &Pending::is_on_gpu)
      .def("host_result", &Pending::host_result)
      .def("host_result_as_dlpack", &Pending::host_result_as_dlpack)
      .def("move_gpu_result_to", &Pending::move_gpu_result_to, "tensor"_a);

  module.def("allreduce", allreduce, "tensors"_a, "outputs"_a.none(), "op"_a.none(),
             "prescale"_a.none(), "postscale"_a.none(), "name"_a.none(), "process_set"_a,
             "wait_follows"_a, "labels"_a = nb::none(), "is_compressed"_a = false);
  module.def("broadcast", broadcast, "tensors"_a, "outputs"_a.none(), "root_rank"_a.none(),
             "name"_a.none(), "process_set"_a, "wait_follows"_a, "labels"_a = nb::none());
  module.def("allgather", allgather, "tensor"_a, "name"_a.none(), "process_set"_a,
             "wait_follows"_a);
  module.def("alltoall", alltoall, "tensor"_a, "splits"_a.none(), "name"_a.none(), "process_set"_a,
             "wait_follows"_a);
  module.def("reducescatter", reducescatter, "tensor"_a, "op"_a.none(), "prescale"_a.none(),
             "postscale"_a.none(), "name"_a.none(), "process_set"_a, "wait_follows"_a,
             "is_compressed"_a);
  module.def("barrier", barrier, "process_set"_a);
  module.def("join", join, "process_set"_a);
}

void define_compiled_calls(nb::module_& module) {
  module.def("start_call", start_call, "call"_a, "tensors"_a, "outputs"_a.none(),
             "splits"_a = nb::none());
  module.def("register_with_tensorflow", compiled::register_with_tensorflow, "lends_callbacks"_a);
  module.def(
      "xla_handler",
      [](bool is_for_gpu) {
        return nb::capsule(reinterpret_cast<void*>(is_for_gpu ? compiled::handle_xla_call_on_gpu
                                                              : compiled::handle_xla_call_on_cpu));
      },
      "is_for_gpu"_a);
}

}  // namespace
}  // namespace roundel::python

NB_MODULE(_core, module) {  // NOLINT: the macro's expansion is nanobind's
  // Handles that a program keeps in globals outlive the module, which is no leak of ours.
  nanobind::set_leak_warnings(false);
  roundel::python::define_errors(module);
  roundel::python::define_lifecycle(module);
  roundel::python::define_recovery(module);
  roundel::python::define_facts(module);
  roundel::python::define_gpu(module);
  roundel::python::define_operations(module);
  roundel::python::define_compiled_calls(module);
  roundel::python::define_tracing(module);
}
