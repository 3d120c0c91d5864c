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
  // An address would not do, since the next gradient is likely to get that of the last.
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
    // Two uses are the gradient's, and that of the object just made.
    if (nb::cast<int>(torch.storage_use_count(torch.storage_address(storage))) <= 2) return;
  }
  call_python(this, "replace_with_copy");
}

}  // namespace roundel::python
