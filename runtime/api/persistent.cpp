#include "runtime/api/persistent.hpp"

namespace roundel {

bool PreparedOperation::rebind(std::size_t index, const TensorView& tensor, int device) {
  const Operand& known = request().operands[index];
  if (known.device != device || known.input.dtype != tensor.dtype ||
      known.input.shape != tensor.shape || !same_layout(known.input, tensor)) {
    return false;
  }
  if (known.input.data == tensor.data) return true;
  leave_last_start_to_gpu();
  operation_->request.operands[index].input.data = tensor.data;
  has_moved_ = true;
  return true;
}

void PreparedOperation::leave_last_start_to_gpu() {
  if (!operation_->stream_sync) return;
  auto next = std::make_shared<Operation>();
  static_cast<Proposal&>(*next) = *operation_;
  next->request = operation_->request;
  next->memory = operation_->memory;
  next->completion.end();
  operation_ = std::move(next);
}

}  // namespace roundel
