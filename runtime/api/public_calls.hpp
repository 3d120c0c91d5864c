// What the parts of the public C++ interface share: its Options, and its way to wait.
#pragma once

#include "roundel/roundel.hpp"
#include "runtime/api/runtime.hpp"

namespace roundel {

inline int device_of(const Options& options) { return options.gpu ? options.gpu->device : kHost; }

inline gpu::StreamHandle stream_of(const Options& options) {
  return options.gpu ? static_cast<gpu::StreamHandle>(options.gpu->stream) : nullptr;
}

inline Request request_for(Kind kind, std::vector<TensorView> inputs, const Options& options) {
  if (options.gpu && options.gpu->device < 0) {
    throw UsageError("Options::gpu names no device; pass the number that roundel::device() gives");
  }
  Request request;
  request.kind = kind;
  request.process_set = options.process_set.id;
  request.name = options.name;
  request.op = options.op;
  request.prescale = options.prescale;
  request.postscale = options.postscale;
  request.stream = stream_of(options);
  request.operands.resize(inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    request.operands[index].input = std::move(inputs[index]);
    request.operands[index].device = device_of(options);
  }
  return request;
}

/// Waits for the operation. If it is on a GPU, so does the stream that it was submitted from.
inline void wait_in_order(const Work& work) {
  work.wait();
  if (const StreamSync* sync = work.operation->stream_sync.get()) {
    sync->make_stream_wait(sync->origin().handle());
  }
}

/// The same for a destructor, which drops any error.
void wait_quietly(const Work& work) noexcept;

}  // namespace roundel
