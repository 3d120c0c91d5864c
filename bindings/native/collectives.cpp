#include "bindings/native/collectives.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings/native/arguments.hpp"
#include "bindings/native/compiled/call.hpp"
#include "bindings/native/streams.hpp"
#include "bindings/native/threads.hpp"
#include "bindings/native/work.hpp"
#include "runtime/api/instance.hpp"

namespace roundel::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace): only "name"_a

using Labels = std::optional<std::vector<std::string>>;
using Peers = std::optional<std::vector<int>>;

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
    constexpr std::string_view kReductions = "hvd.Average, Sum, Adasum, Min, Max or Product";
    // torch.distributed's ReduceOp also converts to an int, but numbers the reductions differently.
    if (!nb::isinstance<nb::int_>(op)) refuse_argument(op, "op", kReductions);
    const int code = argument<int>(op, "op", kReductions);
    if (code < 0 || code > UINT8_MAX)
      throw UsageError(fmt::format("op is {}, but must be {}", code, kReductions));
    request_.op = static_cast<ReduceOp>(code);
    request_.prescale = argument<double>(prescale, "prescale_factor", "a number");
    request_.postscale = argument<double>(postscale, "postscale_factor", "a number");
  }

  Operand& add_input(nb::handle tensor, Access access = Access::kRead) {
    ImportedTensor input = import_tensor(tensor, access, keepalive_);
    if (input.device != kHost) gpu_ = input.device;
    return request_.operands.emplace_back(Operand{std::move(input.view), {}, {}, input.device});
  }

  /// Adds the tensors of an allreduce or a broadcast. With no outputs, they are changed in place.
  void add_elementwise(const nb::list& tensors, const std::optional<nb::list>& outputs,
                       Labels labels) {
    request_.operands.reserve(tensors.size());
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      Operand& operand = add_input(tensors[index], outputs ? Access::kRead : Access::kWrite);
      if (outputs) operand.output = import_on(operand.device, (*outputs)[index], keepalive_);
      if (labels) operand.label = std::move(labels->at(index));
    }
  }

  /// Adds the tensors of an allgather, alltoall or reducescatter that writes into the caller's
  /// memory. A tensor whose output is None is written in place, except in a reducescatter, where it
  /// is another rank's block and is only read.
  void add_with_outputs(const nb::list& tensors, const std::optional<nb::list>& outputs,
                        const Peers& peers, Labels labels = {}) {
    const std::size_t count = tensors.size();
    if ((outputs && outputs->size() != count) || (peers && peers->size() != count)) {
      throw UsageError("the lists of inputs, outputs and ranks must have the same length");
    }
    request_.has_outputs = true;
    request_.operands.reserve(count);
    for (std::size_t index = 0; index < count; ++index) {
      const nb::object output = outputs ? nb::borrow((*outputs)[index]) : nb::none();
      const bool is_written = output.is_none() && !reduces(request_.kind);
      Operand& operand = add_input(tensors[index], is_written ? Access::kWrite : Access::kRead);
      if (!output.is_none()) operand.output = import_on(operand.device, output, keepalive_);
      if (peers) operand.peer = (*peers)[index];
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
                 bool wait_follows, Labels labels, bool is_compressed, bool shapes_may_differ) {
  Submission submission(Kind::kAllreduce, name, process_set);
  submission.request().shapes_may_differ = shapes_may_differ;
  submission.request().allows_half_sums = is_compressed;
  submission.reduce_with(op, prescale, postscale);
  submission.add_elementwise(tensors, outputs, std::move(labels));
  return submission.submit(wait_follows);
}

PyWork broadcast(const nb::list& tensors, nb::handle root_rank, nb::handle name, int process_set,
                 const std::optional<nb::list>& outputs, bool wait_follows, Labels labels,
                 bool shapes_may_differ) {
  Submission submission(Kind::kBroadcast, name, process_set);
  submission.request().shapes_may_differ = shapes_may_differ;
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

PyWork allgather_into(const nb::list& tensors, const std::optional<nb::list>& outputs,
                      const Peers& peers, nb::handle name, int process_set, bool wait_follows,
                      Labels labels) {
  Submission submission(Kind::kAllgather, name, process_set);
  submission.add_with_outputs(tensors, outputs, peers, std::move(labels));
  return submission.submit(wait_follows);
}

PyWork alltoall_into(const nb::list& tensors, const nb::list& outputs, const Peers& peers,
                     nb::handle name, int process_set, bool wait_follows) {
  Submission submission(Kind::kAlltoall, name, process_set);
  submission.add_with_outputs(tensors, outputs, peers);
  return submission.submit(wait_follows);
}

PyWork reducescatter_into(const nb::list& tensors, const nb::list& outputs, const Peers& peers,
                          nb::handle op, nb::handle name, int process_set, nb::handle prescale,
                          nb::handle postscale, bool wait_follows, bool is_compressed) {
  Submission submission(Kind::kReducescatter, name, process_set);
  submission.request().allows_half_sums = is_compressed;
  submission.reduce_with(op, prescale, postscale);
  submission.add_with_outputs(tensors, outputs, peers);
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

template <Kind Direction>
PyWork message(nb::handle tensor, int peer, std::int64_t tag, int process_set, bool wait_follows,
               nb::handle name) {
  Submission submission(Direction, name, process_set);
  submission.request().tag = tag;
  submission.add_input(tensor, Direction == Kind::kSend ? Access::kRead : Access::kWrite).peer =
      peer;
  return submission.submit(wait_follows);
}

PyWork barrier(int process_set, bool wait_follows) {
  return Submission(Kind::kBarrier, nb::none(), process_set).submit(wait_follows);
}

PyWork join(int process_set) {
  return Submission(Kind::kJoin, nb::none(), process_set).submit(true);
}

}  // namespace

void define_collectives(nb::module_& module) {
  nb::enum_<Defer>(module, "Defer")
      .value("NEVER", Defer::kNever)
      .value("WHEN_ALL_BLOCKED", Defer::kWhenAllBlocked)
      .value("AS_LAST_RESORT", Defer::kAsLastResort);
  nb::class_<PyWork>(module, "Work")
      .def("done", &PyWork::done)
      .def("wait", [](PyWork& work) { work.wait(Defer::kNever); })
      .def("wait_or_defer", &PyWork::wait, "when"_a)
      .def("source", &PyWork::source)
      .def("result_shape", [](const PyWork& work) { return work.result().shape; })
      .def("rows_from", [](const PyWork& work) { return work.result().rows_from; })
      .def("is_refused", &PyWork::is_refused)
      .def("absent_ranks", &PyWork::absent_ranks)
      .def("last_to_join", &PyWork::last_to_join)
      .def("is_on_gpu", &PyWork::is_on_gpu)
      .def("host_result", &PyWork::host_result)
      .def("host_result_as_dlpack", &PyWork::host_result_as_dlpack)
      .def("move_gpu_result_to", &PyWork::move_gpu_result_to, "tensor"_a);
  module.attr("BITWISE_OPS") = nb::make_tuple(static_cast<int>(ReduceOp::kBitwiseAnd),
                                              static_cast<int>(ReduceOp::kBitwiseOr),
                                              static_cast<int>(ReduceOp::kBitwiseXor));
  nb::class_<Alarm>(module, "Alarm").def(nb::init<>()).def("ring", &Alarm::ring);
  module.def("wait_for_any", PyWork::wait_for_any, "works"_a, "seconds"_a, "alarm"_a = nb::none(),
             "blocks_program"_a = true);

  module.def("allreduce", allreduce, "tensors"_a, "op"_a.none(), "name"_a.none(), "process_set"_a,
             "prescale"_a.none() = 1.0, "postscale"_a.none() = 1.0, "outputs"_a = nb::none(),
             "wait_follows"_a = true, "labels"_a = nb::none(), "is_compressed"_a = false,
             "shapes_may_differ"_a = false);
  module.def("broadcast", broadcast, "tensors"_a, "root_rank"_a.none(), "name"_a.none(),
             "process_set"_a, "outputs"_a = nb::none(), "wait_follows"_a = true,
             "labels"_a = nb::none(), "shapes_may_differ"_a = false);
  module.def("allgather", allgather, "tensor"_a, "name"_a.none(), "process_set"_a,
             "wait_follows"_a = true);
  module.def("alltoall", alltoall, "tensor"_a, "splits"_a.none(), "name"_a.none(), "process_set"_a,
             "wait_follows"_a = true);
  module.def("reducescatter", reducescatter, "tensor"_a, "op"_a.none(), "name"_a.none(),
             "process_set"_a, "prescale"_a.none() = 1.0, "postscale"_a.none() = 1.0,
             "wait_follows"_a = true, "is_compressed"_a = false);
  module.def("allgather_into", allgather_into, "tensors"_a, "outputs"_a.none(), "peers"_a.none(),
             "name"_a.none(), "process_set"_a, "wait_follows"_a = true, "labels"_a = nb::none());
  module.def("alltoall_into", alltoall_into, "tensors"_a, "outputs"_a, "peers"_a.none(),
             "name"_a.none(), "process_set"_a, "wait_follows"_a = true);
  module.def("reducescatter_into", reducescatter_into, "tensors"_a, "outputs"_a, "peers"_a.none(),
             "op"_a.none(), "name"_a.none(), "process_set"_a, "prescale"_a.none() = 1.0,
             "postscale"_a.none() = 1.0, "wait_follows"_a = true, "is_compressed"_a = false);
  module.def("send", message<Kind::kSend>, "tensor"_a, "peer"_a, "tag"_a, "process_set"_a,
             "wait_follows"_a = true, "name"_a = nb::none());
  module.def("recv", message<Kind::kReceive>, "tensor"_a, "peer"_a, "tag"_a, "process_set"_a,
             "wait_follows"_a = true, "name"_a = nb::none());
  module.def("barrier", barrier, "process_set"_a, "wait_follows"_a = true);
  module.def("join", join, "process_set"_a);
  module.def("start_call", start_call, "call"_a, "tensors"_a, "outputs"_a = nb::none(),
             "splits"_a = nb::none());
}

}  // namespace roundel::python
