// A PyTorch parameter as the reducer sees it.
#pragma once

#include <memory>

#include "bindings/native/reducer/autograd.hpp"
#include "runtime/reducer/parameter.hpp"

namespace roundel::python {

/// A callback that several parameters share. It is called once in each backward pass that reaches
/// any of them, before that parameter's reducer is told. Python knows it as _core.PassListener.
struct PassListener {
  explicit PassListener(nb::object function) : call(std::move(function)) {}

  nb::object call;
  std::int64_t last_task = -1;
};

/// A reducer::Parameter over a PyTorch tensor, which Python knows as _core.Parameter. The methods
/// that run in every step are here, and those that compute with tensors are in its Python subclass,
/// in watch.py. It holds the tensor weakly, and needs the GIL.
class PyParameter final : public reducer::Parameter {
 public:
  explicit PyParameter(nb::handle tensor) : tensor_(nb::weakref(tensor)) {}

  [[nodiscard]] nb::object tensor() const { return tensor_(); }
  /// Its .grad, or None.
  [[nodiscard]] nb::object gradient() const;

  reducer::Form form() override;
  reducer::Stamp stamp() override;
  void unshare() override;

  void announce_accumulations() override {
    if (!std::exchange(announces_, true)) call_python(this, "announce_accumulations");
  }
  void abandon() override { call_python(this, "replace_with_copy"); }
  void adopt_stand_in() override { call_python(this, "adopt_stand_in"); }
  void set_to_zero() override { call_python(this, "set_to_zero"); }
  bool is_zero() override { return nb::cast<bool>(call_python(this, "is_zero")); }
  void keep_copy() override { call_python(this, "keep_copy"); }
  void add_copy(double factor) override { call_python(this, "add_copy", factor); }
  void drop_copy() override { call_python(this, "drop_copy"); }

  std::shared_ptr<PassListener> listener;  // if it is a prepared model's
  int gpu = -1;                            // its ordinal, if the parameter is on one

 private:
  nb::object tensor_;
  nb::object last_gradient_;  // a weak reference to the tensor that `identity_` stands for
  std::uint64_t identity_ = 0;
  bool announces_ = false;
};

}  // namespace roundel::python
