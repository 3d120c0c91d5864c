// The extension module roundel._core: the runtime's API, as Python functions. roundel/_core.pyi
// declares their types.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings/native/arguments.hpp"
#include "bindings/native/collectives.hpp"
#include "bindings/native/compiled/tensorflow.hpp"
#include "bindings/native/compiled/xla.hpp"
#include "bindings/native/reducer/module.hpp"
#include "bindings/native/streams.hpp"
#include "bindings/native/threads.hpp"
#include "bindings/native/work.hpp"
#include "common/launch_info.hpp"
#include "ops/mpi/mpi_transport.hpp"
#include "runtime/api/captured_graph.hpp"
#include "runtime/api/instance.hpp"
#include "runtime/startup/world.hpp"

namespace roundel::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace): only "name"_a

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
  const nb::exception<CollectiveError> collective(module, "CollectiveError", PyExc_RuntimeError);
  collective.attr("__doc__") =
      "An operation could not be carried out: the ranks disagree about it, they are deadlocked, or "
      "a rank, a GPU or the network has failed. CollectiveError and HorovodInternalError are the "
      "same class.";
  module.attr("HorovodInternalError") = collective;
  // Horovod raises ValueError from rank() before init(), and its own error from a collective.
  const nb::exception<NotInitializedError> not_initialized(
      module, "NotInitializedError", nb::make_tuple(collective, nb::handle(PyExc_ValueError)));
  not_initialized.attr("__doc__") = "A call was made before init() or after shutdown().";
}

void define_lifecycle(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> no_gil;
  module.def(
      "init",
      [](int threads, std::vector<int> world_ranks, std::optional<int> communicator) {
        instance::start(interruptible(), threads, {std::move(world_ranks), communicator});
      },
      "threads"_a = 0, "world_ranks"_a = std::vector<int>(), "communicator"_a = nb::none(), no_gil);
  module.def("has_mpi", [] { return World::get().has_mpi(); });
  module.def("mpi_allows_all_threads", [] {
    instance::usable();
    if (!World::get().has_mpi()) return false;
    const mpi::Api& api = *World::get().mpi().api;
    mpi::start(api);  // a job of one process has not started MPI, which the caller will use
    return mpi::allows_all_threads(api);
  });
  module.def("lead_from_this_thread", [] { instance::usable()->lead_from_this_thread(); });
  module.def("advise_without_join", [] { instance::usable()->advise_without_join(); });
  module.def("shutdown", [] {
    {
      const nb::gil_scoped_release released;
      instance::stop(interruptible());
    }
    PyWork::release_dropped();
  });
  module.def("leave_job", instance::leave_job, no_gil);
  module.def("enrol_this_thread", [] { instance::usable()->enrol_this_thread(); });
  module.def("is_forked_child", instance::is_forked_child);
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
  module.def("launched_as", [] {
    const LaunchInfo launch = LaunchInfo::of(current_environment());
    return launch.is_roundel_run && launch.launcher_kind != LauncherKind::kTorchrun
               ? std::optional(std::pair(launch.rank, launch.size))
               : std::nullopt;
  });
  module.def("is_rank_taken",
             [] { return SupervisorClient(current_environment()).is_rank_taken(); });
  module.def("take_over", [] {
    return std::string(kTakeOvers[Settings::read(current_environment()).take_over]);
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
  module.def("can_follow_all_streams", [] {
    return has_cuda() && gpu::load_api().versions().driver >= gpu::kRecordsAllStreams &&
           static_cast<GpuPath>(instance::get()->settings().gpu_path) != GpuPath::kHost;
  });
  nb::class_<CapturedGraph>(module, "CapturedGraph")
      .def(
          "__init__",
          [](CapturedGraph* self) {
            new (self) CapturedGraph(*instance::usable(), interruptible());
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def("has_collectives", &CapturedGraph::has_collectives)
      .def("before_replay",
           [](CapturedGraph& self) {
             classify_this_thread();
             const nb::gil_scoped_release no_gil;
             self.before_replay(*instance::usable(), interruptible());
           })
      .def("after_replay", [](const CapturedGraph& self) {
        const std::shared_ptr<Runtime> runtime = instance::usable();
        self.after_replay(*runtime, current_stream(runtime->binding().last_choice()));
      });
}

void define_compiled_calls(nb::module_& module) {
  module.def("register_with_tensorflow", compiled::register_with_tensorflow, "lends_callbacks"_a);
  module.def("register_gpu_kernel", compiled::register_gpu_kernel, "device_type"_a, "label"_a = "");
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

/// The report's PyTorch hooks reach the runtime's StepMeter through this handle. The hooks outlive
/// the runtime, and the workers of a data loader inherit them; in both cases use() does nothing. It
/// is immutable.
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
  roundel::python::define_collectives(module);
  roundel::python::define_reducer(module);
  roundel::python::define_compiled_calls(module);
  roundel::python::define_tracing(module);
}
