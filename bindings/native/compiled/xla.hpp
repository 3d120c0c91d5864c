// The custom call behind roundel.jax. It takes a token and the tensors, returns the same, and has
// the call as its one attribute. It waits, which is safe because the token orders the calls.
#pragma once

#include "bindings/native/compiled/xla_abi.hpp"

namespace roundel::compiled {

xla::Error* handle_xla_call_on_cpu(xla::CallFrame* frame);
/// The host waits for the negotiation only. XLA's stream waits for the rest.
xla::Error* handle_xla_call_on_gpu(xla::CallFrame* frame);

}  // namespace roundel::compiled
