#include "bindings/native/reducer/parameter.hpp"

namespace roundel::python {

nb::object PyParameter::gradient() const {
  const nb::object parameter = tensor();
  return parameter.is_none() ? nb::none() : nb::getattr(parameter, autograd().grad);
}

reducer::Form PyParameter::form() {
  const nb::object now = gradient();
  if (now.is_none()) return reducer::Form::kAbsent;
  return is_true(now, autograd().is_sparse) ? reducer::Form::kSparse : reducer::Form::kDense;
}

reducer::Stamp PyParameter::stamp() {
  const nb::object now = gradient();
  if (now.is_none()) return {};
  // A weak reference identifies the tensor. Its address would not, because the next gradient is
  // likely to be allocated at the same address.
  if (!last_gradient_ || !last_gradient_().is(now)) {
    last_gradient_ = nb::weakref(now);
    ++identity_;
  }
  return {identity_, nb::cast<std::uint64_t>(autograd().version_of(now))};
}

// A new gradient can be a view of one that earlier layers are yet to read. Adding `weight[None]` to
// an activation does that.
void PyParameter::unshare() {
  const Autograd& torch = autograd();
  const nb::object now = gradient();
  if (now.is_none() || is_true(now, torch.is_sparse)) return;
  if (!torch.storage_use_count.is_none()) {
    const nb::object storage = now.attr(torch.untyped_storage)();
    // An unshared storage has two references: the gradient's, and the `storage` object above.
    if (nb::cast<int>(torch.storage_use_count(torch.storage_address(storage))) <= 2) return;
  }
  call_python(this, "replace_with_copy");
}

}  // namespace roundel::python
