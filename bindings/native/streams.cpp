#include "bindings/native/streams.hpp"

#include "roundel/types.hpp"

namespace roundel::python {
namespace {

// Never destroyed, since that would come after the interpreter's end.
nanobind::object& stream_source() {
  static auto* const source = new nanobind::object;
  return *source;
}

}  // namespace

void set_stream_source(nanobind::callable source) { stream_source() = std::move(source); }

gpu::StreamHandle current_stream(int device) {
  if (!stream_source())
    throw UsageError(
        "this call accepts GPU tensors only through roundel.torch; use that package, or copy the "
        "tensor to the CPU");
  const auto address = nanobind::cast<std::uintptr_t>(stream_source()(device));
  return reinterpret_cast<gpu::StreamHandle>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace roundel::python
