#include "bindings/native/reducer/module.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/native/reducer/reducer.hpp"
#include "bindings/native/threads.hpp"
#include "runtime/api/instance.hpp"

namespace roundel::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace): only "name"_a

using reducer::Change;
using reducer::Marks;
using reducer::StepChecks;

/// Horovod's `groups`, with each tensor as its index.
using PyGroups = std::optional<std::variant<std::size_t, std::vector<reducer::Indices>>>;
/// A parameter, its label, its bytes, whether it is trainable, and its GPU or -1.
using PyEntry = std::tuple<std::shared_ptr<PyParameter>, std::string, std::size_t, bool, int>;
using PyProgress = std::tuple<std::size_t, bool, bool>;

reducer::Groups groups_from(PyGroups groups) {
  if (!groups) return {};
  if (const auto* count = std::get_if<std::size_t>(&*groups)) return {*count};
  return {0, std::get<std::vector<reducer::Indices>>(std::move(*groups))};
}

void construct_reducer(PyReducer* self, int process_set, std::tuple<int, double, double> arithmetic,
                       bool is_compressed) {
  Request buckets;
  buckets.kind = Kind::kAllreduce;
  buckets.process_set = process_set;
  buckets.op = static_cast<ReduceOp>(std::get<0>(arithmetic));
  buckets.prescale = std::get<1>(arithmetic);
  buckets.postscale = std::get<2>(arithmetic);
  buckets.allows_half_sums = is_compressed;
  new (self) PyReducer(buckets);
}

void set_parameters(PyReducer& self, std::vector<PyEntry> given, PyGroups groups,
                    std::size_t bucket_size) {
  std::vector<reducer::Entry> entries;
  for (auto& [parameter, label, bytes, is_trainable, gpu] : given) {
    parameter->gpu = gpu;
    entries.push_back({std::move(parameter), std::move(label), bytes, is_trainable, gpu != kHost});
  }
  self.machine().set_parameters(std::move(entries), groups_from(std::move(groups)), bucket_size);
}

/// The vote of TensorFlow and Keras, which hand over a finished list of gradients. It finds out
/// which gradients any rank has, and in what form. Those frameworks send the buckets themselves,
/// since the buckets may be nodes of a graph. It needs the GIL.
class ListVote {
 public:
  explicit ListVote(const std::vector<reducer::Form>& own) {
    vote_->status = {.stepping = 1, .has_unreduced = 1};
    for (const reducer::Form form : own) vote_->forms.push_back(reducer::Forms::of(form));
  }

  /// Starts the vote. The caller must wait for it at once, since no background thread is woken.
  [[nodiscard]] PyWork cast(const std::string& optimizer, int process_set) const {
    classify_this_thread();
    const std::shared_ptr<Runtime> runtime = instance::usable();
    PreparedOperation operation = prepare_vote(*runtime, optimizer, process_set, vote_);
    return {runtime->start(operation, Then::kWait), {}};
  }

  /// The form that each total will have: dense if any member's gradient is.
  [[nodiscard]] std::vector<reducer::Form> forms() const {
    using reducer::Form;
    std::vector<Form> merged;
    for (const reducer::Forms forms : vote_->forms) {
      const Form unless_dense = forms.sparse ? Form::kSparse : Form::kAbsent;
      merged.push_back(forms.dense ? Form::kDense : unless_dense);
    }
    return merged;
  }

 private:
  std::shared_ptr<reducer::Vote> vote_ = std::make_shared<reducer::Vote>();
};

nb::list tensors_of(const std::vector<reducer::Parameter*>& parameters) {
  nb::list tensors;
  for (const reducer::Parameter* parameter : parameters) {
    tensors.append(static_cast<const PyParameter*>(parameter)->tensor());
  }
  return tensors;
}

void define_for_all_frameworks(nb::module_& module) {
  nb::enum_<reducer::Form>(module, "Form")
      .value("ABSENT", reducer::Form::kAbsent)
      .value("DENSE", reducer::Form::kDense)
      .value("SPARSE", reducer::Form::kSparse);
  nb::class_<ListVote>(module, "Vote")
      .def(nb::init<const std::vector<reducer::Form>&>())
      .def("cast", &ListVote::cast)
      .def("forms", &ListVote::forms);
  module.def(
      "cut_into_buckets",
      [](const std::vector<std::size_t>& sizes, std::size_t limit, PyGroups groups) {
        return reducer::cut_into_buckets(sizes, limit, groups_from(std::move(groups)));
      },
      "sizes"_a, "limit"_a, "groups"_a = nb::none());
}

void define_parameters(nb::module_& module) {
  module.def("set_autograd", [](const nb::object& compat, nb::object uncompiled) {
    Autograd::instance = new Autograd(compat, std::move(uncompiled));
  });
  nb::class_<Outline>(module, "Outline")
      .def(nb::init<nb::handle>())
      .def("is_stale", &Outline::is_stale)
      .def("accept", &Outline::accept);
  nb::class_<PassListener>(module, "PassListener").def(nb::init<nb::object>());
  nb::class_<PyParameter>(module, "Parameter")
      .def(nb::init<nb::handle>())
      .def_prop_ro("param", &PyParameter::tensor)
      .def_rw("is_sparse", &PyParameter::is_sparse)
      .def_rw("listener", &PyParameter::listener, nb::for_setter(nb::arg().none()))
      .def(
          "owner", [](const PyParameter& self) { return PyReducer::owner_of(self); },
          nb::rv_policy::none)
      .def(
          "before_accumulation",
          [](PyParameter& self, nb::handle) { PyReducer::before_accumulation(self); },
          nb::arg().none())
      .def("after_accumulation",
           [](PyParameter& self, nb::handle) { PyReducer::after_accumulation(self); });
  nb::enum_<Change>(module, "Change")
      .value("NONE", Change::kNone)
      .value("IN_PLACE", Change::kInPlace)
      .value("REPLACED", Change::kReplaced);
  nb::class_<Marks>(module, "Marks")
      .def("__init__",
           [](Marks* self, const nb::list& tensors) {
             std::vector<reducer::Entry> entries;
             for (const nb::handle tensor : tensors) {
               entries.push_back({std::make_shared<PyParameter>(tensor), {}});
             }
             Marks marks;
             marks.take(entries);
             new (self) Marks(std::move(marks));
           })
      .def("change", [](const Marks& self) { return self.change(); })
      .def("survivors", [](const Marks& self) { return tensors_of(self.survivors()); });
}

/// Binds a method of the state machine that never waits.
template <auto Method>
void report(PyReducer& self) {
  (self.machine().*Method)();
}

template <auto Field>
void define_accumulation(nb::class_<PyReducer>& type, const char* name) {
  using Value = std::remove_reference_t<decltype(reducer::Accumulation().*Field)>;
  type.def_prop_rw(
      name, [](PyReducer& self) { return self.machine().accumulation().*Field; },
      [](PyReducer& self, Value value) { self.machine().accumulation().*Field = value; });
}

void define_steps(nb::module_& module) {
  using reducer::Reducer;
  nb::class_<EndOfTask>(module, "EndOfTask").def("__call__", &EndOfTask::operator());
  nb::class_<StepChecks>(module, "StepChecks")
      .def_ro("has_reduced", &StepChecks::has_reduced)
      .def_ro("leader", &StepChecks::leader)
      .def_ro("changed_totals", &StepChecks::changed_totals)
      .def_ro("changed_unreduced", &StepChecks::changed_unreduced)
      .def_ro("rates_differ", &StepChecks::rates_differ)
      .def_ro("batches_differ", &StepChecks::batches_differ)
      .def_ro("is_last_change_only", &StepChecks::is_last_change_only)
      .def_ro("growth", &StepChecks::growth);
  nb::class_<PyReducer> type(module, "Reducer");
  define_accumulation<&reducer::Accumulation::passes>(type, "passes");
  define_accumulation<&reducer::Accumulation::passes_per_step>(type, "passes_per_step");
  define_accumulation<&reducer::Accumulation::is_suspended>(type, "is_suspended");
  type.def("__init__", construct_reducer)
      .def_rw("needs_packing", &PyReducer::needs_packing)
      .def_ro("ended_passes", &PyReducer::ended_passes)
      .def("follow", &PyReducer::follow)
      .def("set_parameters", set_parameters, "entries"_a, "groups"_a.none(), "bucket_size"_a)
      .def("refresh", report<&Reducer::refresh>)
      .def("synchronize",
           [](PyReducer& self) {
             self.settle();
             self.run([&] { self.machine().synchronize(); });
           })
      .def("finish_for_step", &PyReducer::finish_for_step)
      .def("end_step", report<&Reducer::end_step>)
      .def("send_before_join", report<&Reducer::hand_over>)
      .def("finish_before_join",
           [](PyReducer& self) { self.run([&] { self.machine().finish_handing_over(); }); })
      .def("finish_after_join", report<&Reducer::end_join>)
      .def("accept_totals", report<&Reducer::accept_totals>)
      .def("planned", [](PyReducer& self) { return tensors_of(self.machine().plan().parameters); })
      .def("has_changed_gradients",
           [](PyReducer& self) { return self.machine().has_changed_gradients(); })
      .def("has_totals",
           [](PyReducer& self) { return self.machine().state() == reducer::State::kFinal; })
      .def("progress",
           [](PyReducer& self) {
             const reducer::Progress progress = self.machine().progress();
             return PyProgress(progress.passes, progress.is_pending, progress.are_totals);
           })
      .def("resume", [](PyReducer& self, PyProgress progress) {
        const auto [passes, is_pending, are_totals] = progress;
        self.machine().resume({passes, is_pending, are_totals});
      });
}

}  // namespace

void define_reducer(nb::module_& module) {
  define_for_all_frameworks(module);
  define_parameters(module);
  define_steps(module);
}

}  // namespace roundel::python
