#include "bindings/native/compiled/xla.hpp"

#include <fmt/format.h>

#include "bindings/native/compiled/call.hpp"
#include "runtime/api/instance.hpp"

namespace roundel::compiled::xla {
namespace {

constexpr DTypeCodes kXlaCodes{ROUNDEL_XLA_DTYPES};

/// The first buffer is the token.
TensorView tensor_at(const Buffers& buffers, std::size_t index) {
  const Buffer& buffer = *buffers.buffers[index + 1];
  return row_major_view(buffer.data, buffer.dtype, kXlaCodes,
                        {buffer.dims, buffer.dims + buffer.rank});
}

/// Answers XLA's query for the handler's version, if the frame is one. XLA refuses a handler that
/// is much older than itself, so we claim XLA's own minor version: nothing that we use has changed.
bool answer_version_query(const CallFrame& frame) {
  Extension* extension = frame.header.extension;
  if (extension == nullptr || extension->type != kMetadataExtension) return false;
  Metadata& metadata = *reinterpret_cast<MetadataExtension*>(extension)->metadata;
  const int minor = frame.api == nullptr ? 1 : frame.api->version.minor;  // null in old releases
  metadata.version = {{sizeof(Version), nullptr}, kMajorVersion, minor};
  metadata.traits = 0;
  return true;
}

Request request_in(const CallFrame& frame, int device) {
  const auto& json = *static_cast<const Bytes*>(frame.attributes.values[0]);
  Request request = Call::parse({json.data, json.size}).request;
  request.operands.resize(static_cast<std::size_t>(frame.arguments.size - 1));
  for (std::size_t index = 0; Operand & operand : request.operands) {
    operand.device = device;
    operand.input = tensor_at(frame.arguments, index);
    TensorView output = tensor_at(frame.results, index++);
    if (is_elementwise(request.kind) && output.data != operand.input.data) {
      operand.output = std::move(output);
    }
  }
  return request;
}

void copy_result_to(const Operation& operation, const TensorView& output) {
  if (operation.result.shape != output.shape) {
    throw CollectiveError(
        operation.title() +
        " failed: a rank has joined and sent no rows, but under jit the shape of the result is "
        "fixed. Make this call before any rank calls join(), or outside jit");
  }
  if (operation.stream_sync) {
    operation.stream_sync->take_result(output.data, operation.request.stream);
  } else {
    copy_result(operation.result, output.data);
  }
}

Status run(const CallFrame& frame, std::optional<gpu::StreamHandle> stream) {
  const watchdog::HelperScope helping;
  const std::shared_ptr<Runtime> runtime = instance::usable();
  Request request = request_in(frame, stream ? checked_gpu(runtime->binding()) : kHost);
  request.stream = stream.value_or(nullptr);
  const Work work = runtime->submit(std::move(request), Then::kWait);
  // It cannot end early, for Ctrl-C say: XLA would free the buffers.
  work.wait_for_end(executor_wait_options(*runtime));

  const Operation& operation = *work.operation;
  if (Status status = status_of(operation); status.code != Code::kOk) return status;
  if (operation.stream_sync) operation.stream_sync->make_stream_wait(*stream);
  if (has_result(operation.kind)) copy_result_to(operation, tensor_at(frame.results, 0));
  return {};
}

Error* handle(const CallFrame& frame, bool is_on_gpu) {
  if (answer_version_query(frame)) return nullptr;
  std::optional<gpu::StreamHandle> stream;
  if (is_on_gpu) {
    StreamArguments query{{sizeof(query), nullptr}, frame.context, nullptr};
    if (Error* error = frame.api->get_stream(&query)) return error;
    stream = static_cast<gpu::StreamHandle>(query.stream);
  }
  Status status;
  try {
    status = run(frame, stream);
  } catch (const std::exception& error) {
    status = status_of(error);
  }
  if (status.code == Code::kOk) return nullptr;
  ErrorArguments error{
      {sizeof(error), nullptr}, status.message.c_str(), static_cast<int>(status.code)};
  return frame.api->create_error(&error);
}

}  // namespace
}  // namespace roundel::compiled::xla

namespace roundel::compiled {

xla::Error* handle_xla_call_on_cpu(xla::CallFrame* frame) { return xla::handle(*frame, false); }
xla::Error* handle_xla_call_on_gpu(xla::CallFrame* frame) { return xla::handle(*frame, true); }

}  // namespace roundel::compiled
