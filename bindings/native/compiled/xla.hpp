// The XLA custom call behind roundel.jax. It takes a token and the tensors, and returns the same.
// Its one attribute is the Call, as JSON. It blocks, which cannot deadlock because the token gives
// the calls one order on all ranks.
#pragma once

#include "bindings/native/compiled/xla_abi.hpp"

namespace roundel::compiled {

xla::Error* handle_xla_call_on_cpu(xla::CallFrame* frame);
/// The handler for GPUs. It blocks the host only during negotiation, and makes XLA's stream wait
/// for the transfer.
xla::Error* handle_xla_call_on_gpu(xla::CallFrame* frame);

}  // namespace roundel::compiled
