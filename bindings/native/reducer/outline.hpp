// Notices that a program has changed an optimizer's list of parameters.
#pragma once

#include <optional>
#include <vector>

#include "bindings/native/reducer/autograd.hpp"

namespace roundel::python {

/// Which parameters an optimizer has, and which of them are frozen. Python knows it as
/// _core.Outline, and keeps those parameters alive, so that their addresses are not reused. It
/// holds the optimizer weakly, and needs the GIL.
class Outline {
 public:
  explicit Outline(nb::handle optimizer) : optimizer_(nb::weakref(optimizer)) {}

  /// Whether the optimizer's parameters have changed since the last accept().
  bool is_stale() {
    const Autograd& torch = autograd();
    const nb::object optimizer = optimizer_();
    if (optimizer.is_none()) return false;
    now_.clear();
    for (const nb::handle group : nb::getattr(optimizer, torch.param_groups)) {
      for (const nb::handle parameter : nb::object(group[torch.params])) {
        now_.emplace_back(parameter.ptr(), is_true(parameter, torch.requires_grad));
      }
    }
    return now_ != accepted_;
  }
  /// Records the parameters that is_stale() last saw as the current ones.
  void accept() { accepted_ = now_; }

  /// Python's hash of the tuple of the groups' learning rates, or nothing if some rate is not a
  /// plain float.
  [[nodiscard]] std::optional<std::int64_t> hash_of_plain_rates() const {
    nb::list rates;
    for (const nb::handle group : nb::getattr(optimizer_(), autograd().param_groups)) {
      PyObject* const rate = PyDict_GetItem(group.ptr(), autograd().lr.ptr());
      if (rate == nullptr || !PyFloat_CheckExact(rate)) return std::nullopt;
      rates.append(nb::handle(rate));
    }
    return nb::hash(nb::tuple(rates));
  }

 private:
  using List = std::vector<std::pair<const PyObject*, bool>>;

  nb::object optimizer_;
  List accepted_;
  List now_;
};

}  // namespace roundel::python
