#include "bindings/native/compiled/tensorflow.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>

#include "bindings/native/compiled/call.hpp"
#include "bindings/native/compiled/completion_thread.hpp"
#include "bindings/native/compiled/tensorflow_abi.hpp"
#include "runtime/api/instance.hpp"

namespace roundel::compiled::tf {
namespace {

constexpr const char* kOpType = "RoundelCollective";
constexpr DTypeCodes kTfCodes{ROUNDEL_TF_DTYPES};

/// The functions of TensorFlow's C API. They are loaded before the kernel is registered, and
/// constant from then on.
struct {
#define ROUNDEL_DECLARE(name, ...) std::add_pointer_t<__VA_ARGS__> name;
  ROUNDEL_TF_FUNCTIONS(ROUNDEL_DECLARE)  // NOLINT(readability-identifier-naming)
#undef ROUNDEL_DECLARE
} api;
bool lends_callbacks = false;  // see register_with_tensorflow()

template <typename Function>
void look_up(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr)
    throw CollectiveError(fmt::format(
        "this TensorFlow lacks {}, a function that Roundel needs; upgrade TensorFlow", name));
}

void load_functions() {
  void* library = dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr)
    throw CollectiveError(
        "libtensorflow_framework.so.2 is not loaded, so Roundel cannot register its op; use a "
        "standard build of TensorFlow 2, such as the one on PyPI");
#define ROUNDEL_LOAD(name, ...) look_up(library, "TF_" #name, api.name);
  ROUNDEL_TF_FUNCTIONS(ROUNDEL_LOAD)
#undef ROUNDEL_LOAD
}

using Tensor = std::shared_ptr<TF_Tensor>;
using OwnedStatus = std::unique_ptr<TF_Status, void (*)(TF_Status*)>;

OwnedStatus make_status(const Status& status = {}) {
  OwnedStatus made(api.NewStatus(), api.DeleteStatus);
  if (status.code != Code::kOk) {
    api.SetStatus(made.get(), static_cast<int>(status.code), status.message.c_str());
  }
  return made;
}

/// Calls a function whose last argument is a status, and throws what that says.
template <typename Function, typename... Arguments>
auto checked(Function* function, Arguments... arguments) {
  const OwnedStatus status = make_status();
  const auto check = [&] {
    if (api.GetCode(status.get()) != 0) throw CollectiveError(api.Message(status.get()));
  };
  if constexpr (std::is_void_v<decltype(function(arguments..., nullptr))>) {
    function(arguments..., status.get());
    check();
  } else {
    auto result = function(arguments..., status.get());
    check();
    return result;
  }
}

TensorView view_of(const Tensor& tensor) {
  std::vector<std::int64_t> shape(static_cast<std::size_t>(api.NumDims(tensor.get())));
  for (int dim = 0; std::int64_t & extent : shape) extent = api.Dim(tensor.get(), dim++);
  return row_major_view(api.TensorData(tensor.get()), api.TensorType(tensor.get()), kTfCodes,
                        std::move(shape));
}

/// Views an input. The context holds its inputs and outputs until the kernel is done, so no view
/// keeps a reference, which would also stop TensorFlow from reusing an input's memory for an
/// output.
TensorView input_of(Context* context, int index) {
  TF_Tensor* tensor = nullptr;
  checked(api.GetInput, context, index, &tensor);
  return view_of(Tensor(tensor, api.DeleteTensor));
}

TensorView output_like(Context* context, int index, const TensorView& input) {
  int forwarded = 0;
  return view_of(
      Tensor(checked(api.ForwardInputOrAllocateOutput, context, &index, 1, index,
                     input.shape.data(), static_cast<int>(input.shape.size()), &forwarded),
             api.DeleteTensor));
}

void* new_output(Context* context, int index, DType dtype, const std::vector<std::int64_t>& shape) {
  const Tensor tensor(
      checked(api.AllocateOutput, context, index, kTfCodes.at(static_cast<std::size_t>(dtype)),
              shape.data(), static_cast<int>(shape.size()),
              static_cast<std::size_t>(count_of(shape)) * size_of(dtype)),
      api.DeleteTensor);
  return api.TensorData(tensor.get());
}

/// Inlining prefixes a node's name with its callers', which tells two calls of a function apart.
/// It also adds parts such as "_12", which count nodes and so may differ between ranks.
std::string without_counters(std::string_view node) {
  std::string name;
  for (std::size_t slash = 0; (slash = node.find('/')) != std::string_view::npos;) {
    const bool is_counter =
        slash > 1 && node.front() == '_' && node.find_first_not_of("0123456789", 1) == slash;
    if (!is_counter) name += node.substr(0, slash + 1);
    node.remove_prefix(slash + 1);
  }
  return name += node;
}

void* create_kernel(Construction* construction) {
  try {
    std::int32_t entries = 0;
    std::int32_t size = 0;
    checked(api.OpKernelConstruction_GetAttrSize, construction, "call", &entries, &size);
    std::string json(static_cast<std::size_t>(size), '\0');
    checked(api.OpKernelConstruction_GetAttrString, construction, "call", json.data(), json.size());
    Call call = Call::parse(json);
    if (call.is_scoped) {
      const StringView node = api.OpKernelConstruction_GetName(construction);
      call.request.name = without_counters({node.data, node.size});
    }
    return new Request(std::move(call.request));
  } catch (const std::exception& error) {
    api.OpKernelConstruction_Failure(construction, make_status(status_of(error)).get());
    return nullptr;
  }
}

void delete_kernel(void* kernel) { delete static_cast<Request*>(kernel); }

Request bind_tensors(Request request, Context* context) {
  const int inputs = api.NumInputs(context);
  request.operands.resize(is_elementwise(request.kind) ? static_cast<std::size_t>(inputs) : 1);
  for (int index = 0; Operand & operand : request.operands) {
    operand.input = input_of(context, index);
    if (is_elementwise(request.kind)) {
      TensorView output = output_like(context, index++, operand.input);
      if (output.data != operand.input.data) operand.output = std::move(output);
    }
  }
  if (request.kind == Kind::kAlltoall && inputs > 1) {
    const TensorView splits = input_of(context, 1);
    if (splits.dtype != DType::kInt64 || splits.shape.size() != 1) {
      throw UsageError("splits must be a flat list of whole numbers");
    }
    const auto* first = static_cast<const std::int64_t*>(splits.data);
    request.splits.emplace(first, first + splits.shape.front());
  }
  return request;
}

/// Writes the kernel's two outputs: the rows, and how many came from each rank.
void deliver_result(const Operation& operation, Context* context) {
  const OperationResult& result = operation.result;
  const DType dtype = operation.request.operands.front().input.dtype;
  copy_result(result, new_output(context, 0, dtype, result.shape));
  void* counts = new_output(context, 1, DType::kInt64, {std::ssize(result.rows_from)});
  std::copy(result.rows_from.begin(), result.rows_from.end(), static_cast<std::int64_t*>(counts));
}

/// Returns a done callback that can still be called after start_kernel() has returned.
std::function<void()> keep(Done* done) {
  // Before TensorFlow 2.22, `done` points to a libstdc++ std::function on the caller's stack.
  if (lends_callbacks) return std::move(*reinterpret_cast<std::function<void()>*>(done));
  return [done] { api.RunAsyncOpKernelDoneCallback(done); };
}

void end_kernel(const Status& status, Context* context, const std::function<void()>& done) {
  if (status.code != Code::kOk) api.OpKernelContext_Failure(context, make_status(status).get());
  done();
}

/// Marks the request's tensors as being on the GPU. TensorFlow's C API does not reveal the stream
/// of a built-in GPU. So the collective waits for all the work enqueued on the device so far, and
/// the kernel is done only once the GPU has finished it.
void move_to_gpu(Request& request, GpuBinding& binding) {
  if (!is_elementwise(request.kind))
    throw UsageError("this collective has no kernel for GPUs; run it under tf.device('/CPU:0')");
  const int device = checked_gpu(binding);
  for (Operand& operand : request.operands) operand.device = device;
  request.stream = binding.stream_behind_all_work();
}

template <bool IsOnGpu>
void start_kernel(void* kernel, Context* context, Done* callback) {
  const std::function<void()> done = keep(callback);
  const auto finish = [context, done](const Operation& operation) {
    Status status = status_of(operation);
    try {
      if (operation.stream_sync && status.code == Code::kOk) {
        // Each throws if the work has ended by failing.
        std::ignore = operation.stream_sync->has_passed();
        operation.stream_sync->check();
      }
      if (status.code == Code::kOk && has_result(operation.kind))
        deliver_result(operation, context);
    } catch (const std::exception& error) {
      status = status_of(error);
    }
    end_kernel(status, context, done);
  };
  try {
    const watchdog::HelperScope helping;
    const std::shared_ptr<Runtime> runtime = instance::usable();
    CompletionThread& completions = CompletionThread::get();
    Request request = bind_tensors(*static_cast<const Request*>(kernel), context);
    if (IsOnGpu) move_to_gpu(request, runtime->binding());
    completions.add(runtime->submit(std::move(request), Then::kWait), finish);
  } catch (const std::exception& error) {
    end_kernel(status_of(error), context, done);
  }
}

void define_op() {
  Builder* op = api.NewOpDefinitionBuilder(kOpType);
  api.OpDefinitionBuilderAddAttr(op, "call: string");
  api.OpDefinitionBuilderAddAttr(op, "Tin: list(type)");
  api.OpDefinitionBuilderAddAttr(op, "Tout: list(type)");
  api.OpDefinitionBuilderAddInput(op, "inputs: Tin");
  api.OpDefinitionBuilderAddOutput(op, "outputs: Tout");
  // Otherwise the graph's optimiser could fold, merge or drop it, on some ranks only.
  api.OpDefinitionBuilderSetIsStateful(op, true);
  api.OpDefinitionBuilderSetShapeInferenceFunction(op, api.ShapeInferenceContextSetUnknownShape);
  checked(api.RegisterOpDefinition, op);
}

}  // namespace
}  // namespace roundel::compiled::tf

void roundel::compiled::register_with_tensorflow(bool lends_callbacks) {
#ifndef __GLIBCXX__
  if (lends_callbacks) throw CollectiveError("a build with libc++ needs TensorFlow 2.22 or newer");
#endif
  tf::lends_callbacks = lends_callbacks;
  tf::load_functions();
  tf::define_op();
  tf::checked(tf::api.RegisterKernelBuilder, tf::kOpType,
              tf::api.NewAsyncKernelBuilder(tf::kOpType, "CPU", tf::create_kernel,
                                            tf::start_kernel<false>, tf::delete_kernel));
}

void roundel::compiled::register_gpu_kernel(const std::string& device_type,
                                            const std::string& label) {
  TF_KernelBuilder* kernel =
      tf::api.NewAsyncKernelBuilder(tf::kOpType, device_type.c_str(), tf::create_kernel,
                                    tf::start_kernel<true>, tf::delete_kernel);
  if (!label.empty()) tf::api.KernelBuilder_Label(kernel, label.c_str());
  tf::checked(tf::api.RegisterKernelBuilder, tf::kOpType, kernel);
}
