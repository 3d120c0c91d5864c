#include "bindings/native/trace.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "runtime/api/instance.hpp"

namespace roundel::python {
namespace {

using trace::Phase;
using trace::StepMeter;

/// A probe's hooks outlive the runtime, and are inherited by the workers of a data loader. In both
/// cases this does nothing. Immutable.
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
    } catch (const CollectiveError&) {  // NOLINT(bugprone-empty-catch): no CUDA, so the host's time
    }
  });
}

template <Phase Entered>
void enter_phase(const MeterHandle& handle) {
  handle.use([](StepMeter& meter) { meter.enter(Entered); });
}

}  // namespace

void define_tracing(nanobind::module_& module) {
  namespace nb = nanobind;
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

}  // namespace roundel::python
