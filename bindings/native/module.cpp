// The extension module roundel._core: the runtime's API, as Python functions. roundel/_core.pyi
// declares their types.
#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings/native/compiled/call.hpp"
#include "bindings/native/compiled/tensorflow.hpp"
#include "bindings/native/compiled/xla.hpp"
#include "bindings/native/streams.hpp"
#include "bindings/native/threads.hpp"
#include "bindings/native/work.hpp"
#include "common/launch_info.hpp"
#include "runtime/api/instance.hpp"

namespace roundel::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace): only "name"_a

using Labels = std::optional<std::vector<std::string>>;

/// Converts an argument that the user passed. nanobind's own error would quote this module's
/// signatures, which users never see.
template <typename T>
T argument(nb::handle value, std::string_view name, std::string_view expected) {
  T result{};
  if (nb::try_cast(value, result)) return result;
  throw nb::type_error(
      fmt::format("{} must be {}, but is {}", name, expected, nb::repr(value).c_str()).c_str());
}

/// Builds a Request from Python arguments, and keeps its tensors alive.
class Submission {
 public:
  Submission(Kind kind, nb::handle name, int process_set) : runtime_(instance::usable()) {
    request_.kind = kind;
    if (!name.is_none()) request_.name = argument<std::string>(name, "name", "a string");
    request_.process_set = process_set;
  }

  explicit Submission(Request request)
      : runtime_(instance::usable()), request_(std::move(request)) {}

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

  PyWork submit(bool wait_follows) {
    PyWork::release_dropped();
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

PyWork allreduce(const nb::list& tensors, nb::handle op, nb::handle name, int process_set,
                 nb::handle prescale, nb::handle postscale, const std::optional<nb::list>& outputs,
                 bool wait_follows, Labels labels, bool is_compressed) {
  Submission submission(Kind::kAllreduce, name, process_set);
  submission.request().allows_half_sums = is_compressed;
  submission.reduce_with(op, prescale, postscale);
  submission.add_elementwise(tensors, outputs, std::move(labels));
  return submission.submit(wait_follows);
}

PyWork broadcast(const nb::list& tensors, nb::handle root_rank, nb::handle name, int process_set,
                 const std::optional<nb::list>& outputs, bool wait_follows, Labels labels) {
  Submission submission(Kind::kBroadcast, name, process_set);
  submission.request().root = argument<int>(root_rank, "root_rank", "a rank");
  submission.add_elementwise(tensors, outputs, std::move(labels));
  return submission.submit(wait_follows);
}

PyWork allgather(nb::handle tensor, nb::handle name, int process_set, bool wait_follows) {
  Submission submission(Kind::kAllgather, name, process_set);
  submission.add_input(tensor);
  return submission.submit(wait_follows);
}

PyWork alltoall(nb::handle tensor, std::optional<std::vector<std::int64_t>> splits, nb::handle name,
                int process_set, bool wait_follows) {
  Submission submission(Kind::kAlltoall, name, process_set);
  submission.request().splits = std::move(splits);
  submission.add_input(tensor);
  return submission.submit(wait_follows);
}

PyWork reducescatter(nb::handle tensor, nb::handle op, nb::handle name, int process_set,
                     nb::handle prescale, nb::handle postscale, bool wait_follows,
                     bool is_compressed) {
  Submission submission(Kind::kReducescatter, name, process_set);
  submission.request().allows_half_sums = is_compressed;
  submission.reduce_with(op, prescale, postscale);
  submission.add_input(tensor);
  return submission.submit(wait_follows);
}

/// Starts, outside any graph, the collective that `json` describes.
PyWork start_call(const std::string& json, const nb::list& tensors,
                  const std::optional<nb::list>& outputs,
                  std::optional<std::vector<std::int64_t>> splits) {
  Request request = compiled::Call::parse(json).request;
  request.splits = std::move(splits);
  Labels labels;
  for (Operand& operand : std::exchange(request.operands, {})) {
    (labels ? *labels : labels.emplace()).push_back(std::move(operand.label));
  }
  Submission submission(std::move(request));
  if (is_elementwise(submission.request().kind)) {
    submission.add_elementwise(tensors, outputs, std::move(labels));
  } else {
    submission.add_input(tensors[0]);
    if (labels) submission.request().operands.front().label = labels->front();
  }
  return submission.submit(true);
}

PyWork barrier(int process_set) {
  return Submission(Kind::kBarrier, nb::none(), process_set).submit(true);
}

PyWork join(int process_set) {
  return Submission(Kind::kJoin, nb::none(), process_set).submit(true);
}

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
    mpi::start();  // a job of one process has not started MPI, which the caller will use
    return mpi::allows_all_threads();
  });
  module.def("lead_from_this_thread", [] { instance::usable()->lead_from_this_thread(); });
  module.def("shutdown", [] {
    {
      const nb::gil_scoped_release released;
      instance::stop(interruptible());
    }
    PyWork::release_dropped();
  });
  module.def("is_initialized", instance::is_running);
  module.def(
      "add_process_set",
      [](nb::handle ranks) {
        auto listed = argument<std::vector<int>>(ranks, "a process set", "a list of ranks");
        const nb::gil_scoped_release released;
        return instance::usable()->add_process_set(std::move(listed), interruptible());
      },
      "ranks"_a);
  module.def(
      "remove_process_set",
      [](int id) { instance::usable()->remove_process_set(id, interruptible()); }, "id"_a, no_gil);
  module.def(
      "add_process_group",
      [](std::vector<int> ranks, double seconds) {
        return instance::usable()->add_process_group(
            std::move(ranks), std::chrono::duration<double>(seconds), interruptible());
      },
      "ranks"_a, "seconds"_a, no_gil);
  module.def(
      "remove_process_group",
      [](int id) { instance::usable()->remove_process_group(id, interruptible()); }, "id"_a,
      no_gil);
}

void define_recovery(nb::module_& module) {
  module.def("retire_this_thread", [] {
    if (!instance::is_forked_child() && instance::is_running()) {
      instance::get()->retire_this_thread();
    }
  });
  module.def("report_fatal_error", instance::report_fatal_error, "error"_a, "status"_a);
  module.def("report_work", instance::report_work, "threads"_a, "has_main_ended"_a);
  module.def("listen_for_questions",
             [] { return SupervisorClient(current_environment()).listen_for_questions(); });
  module.def("size_on_one_host", [] {
    const LaunchInfo launch = LaunchInfo::of(current_environment());
    return launch.is_on_one_host() ? launch.size : 0;
  });
  module.def("report_preemption",
             [] { SupervisorClient(current_environment()).report(Milestone::kPreempted); });
  module.def("have_hosts_changed",
             [] { return SupervisorClient(current_environment()).have_hosts_changed(); });
  module.def("ask_for_restart",
             [] { SupervisorClient(current_environment()).report(Milestone::kRestarting); });
}

void define_queries(nb::module_& module) {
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
  nb::enum_<Defer>(module, "Defer")
      .value("NEVER", Defer::kNever)
      .value("WHEN_ALL_BLOCKED", Defer::kWhenAllBlocked)
      .value("AS_LAST_RESORT", Defer::kAsLastResort);
  nb::class_<PyWork>(module, "Work")
      .def("done", &PyWork::done)
      .def("wait", [](PyWork& work) { work.wait(Defer::kNever); })
      .def("wait_or_defer", &PyWork::wait, "when"_a)
      .def("result_shape", [](const PyWork& work) { return work.result().shape; })
      .def("rows_from", [](const PyWork& work) { return work.result().rows_from; })
      .def("is_refused", &PyWork::is_refused)
      .def("absent_ranks", &PyWork::absent_ranks)
      .def("last_to_join", &PyWork::last_to_join)
      .def("is_on_gpu", &PyWork::is_on_gpu)
      .def("host_result", &PyWork::host_result)
      .def("host_result_as_dlpack", &PyWork::host_result_as_dlpack)
      .def("move_gpu_result_to", &PyWork::move_gpu_result_to, "tensor"_a);

  module.def("allreduce", allreduce, "tensors"_a, "op"_a.none(), "name"_a.none(), "process_set"_a,
             "prescale"_a.none() = 1.0, "postscale"_a.none() = 1.0, "outputs"_a = nb::none(),
             "wait_follows"_a = true, "labels"_a = nb::none(), "is_compressed"_a = false);
  module.def("broadcast", broadcast, "tensors"_a, "root_rank"_a.none(), "name"_a.none(),
             "process_set"_a, "outputs"_a = nb::none(), "wait_follows"_a = true,
             "labels"_a = nb::none());
  module.def("allgather", allgather, "tensor"_a, "name"_a.none(), "process_set"_a,
             "wait_follows"_a = true);
  module.def("alltoall", alltoall, "tensor"_a, "splits"_a.none(), "name"_a.none(), "process_set"_a,
             "wait_follows"_a = true);
  module.def("reducescatter", reducescatter, "tensor"_a, "op"_a.none(), "name"_a.none(),
             "process_set"_a, "prescale"_a.none() = 1.0, "postscale"_a.none() = 1.0,
             "wait_follows"_a = true, "is_compressed"_a = false);
  module.def("barrier", barrier, "process_set"_a);
  module.def("join", join, "process_set"_a);
}

void define_compiled_calls(nb::module_& module) {
  module.def("start_call", start_call, "call"_a, "tensors"_a, "outputs"_a = nb::none(),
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

using trace::Phase;
using trace::StepMeter;

/// The runtime's StepMeter, as the report's PyTorch hooks hold it. The hooks outlive the runtime,
/// and the workers of a data loader inherit them; in both cases use() does nothing. It is
/// immutable.
class MeterHandle {
 public:
  MeterHandle() {
    const std::shared_ptr<Runtime> runtime = instance::usable();
    if (runtime->tracer().meter() != nullptr) runtime_ = runtime;
  }

  template <typename Action>
  void use(Action action) const {
    if (instance::is_forked_child()) return;
    if (const std::shared_ptr<Runtime> runtime = runtime_.lock()) {
      action(*runtime->tracer().meter());
    }
  }

 private:
  std::weak_ptr<Runtime> runtime_;
};

void follow_stream(const MeterHandle& handle, int ordinal, std::uintptr_t address) {
  handle.use([&](StepMeter& meter) {
    try {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has no other type for it
      meter.follow({{gpu::load_api(), ordinal}, reinterpret_cast<gpu::StreamHandle>(address)});
    } catch (const CollectiveError&) {  // NOLINT(bugprone-empty-catch): use the host's clock
    }
  });
}

template <Phase Entered>
void enter_phase(const MeterHandle& handle) {
  handle.use([](StepMeter& meter) { meter.enter(Entered); });
}

void define_tracing(nb::module_& module) {
  module.def("start_timeline", [](const nb::bytes& path, bool marks_cycles) {
    const std::string text(path.c_str(), path.size());
    const nb::gil_scoped_release no_gil;
    instance::usable()->tracer().start_timeline(text, marks_cycles);
  });
  module.def(
      "stop_timeline", [] { instance::usable()->tracer().stop_timeline(); },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("report_path", [] {
    const std::string path = instance::get()->settings().report;
    return nb::bytes(path.data(), path.size());
  });
  nb::class_<MeterHandle>(module, "Meter")
      .def(nb::init<>())
      .def("enter_data", enter_phase<Phase::kData>)
      .def("enter_other", enter_phase<Phase::kOther>)
      .def("enter_compute", enter_phase<Phase::kCompute>)
      .def("enter_evaluation", enter_phase<Phase::kEvaluation>)
      .def("begin_forward",
           [](const MeterHandle& handle, std::uint64_t samples) {
             handle.use([=](StepMeter& meter) { meter.begin_forward(samples); });
           })
      .def("end_step",
           [](const MeterHandle& handle, std::uint64_t parameters) {
             handle.use([=](StepMeter& meter) { meter.end_step(parameters); });
           })
      .def("follow", follow_stream);
}

}  // namespace
}  // namespace roundel::python

NB_MODULE(_core, module) {  // NOLINT: the macro's expansion is nanobind's
  // Handles that a program keeps in globals outlive the module, which is no leak of ours.
  nanobind::set_leak_warnings(false);
  roundel::python::define_errors(module);
  roundel::python::define_lifecycle(module);
  roundel::python::define_recovery(module);
  roundel::python::define_queries(module);
  roundel::python::define_gpu(module);
  roundel::python::define_operations(module);
  roundel::python::define_compiled_calls(module);
  roundel::python::define_tracing(module);
}
