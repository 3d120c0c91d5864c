// The functions of PyTorch that the reducer's hooks call. Their names are private to PyTorch, so
// roundel/_compat/torch.py looks them up. Everything here needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <utility>

namespace roundel::python {

namespace nb = nanobind;

/// PyTorch's autograd functions, and the interned names of the attributes that every step reads.
struct Autograd {
  /// `uncompiled(object, name, *arguments)` must call that method with torch.compile kept out.
  Autograd(const nb::object& module, nb::object uncompiled)
      : compat(module),
        current_task(module.attr("current_task")),
        current_node(module.attr("current_node")),
        queue_callback(module.attr("queue_callback")),
        version_of(module.attr("version_of")),
        storage_address(module.attr("storage_address")),
        storage_use_count(module.attr("storage_use_count")),
        call_uncompiled(std::move(uncompiled)) {}

  /// The one instance, which Python sets before it makes a Parameter. It is never destroyed,
  /// because static destructors run after the interpreter has ended.
  static inline const Autograd* instance = nullptr;

  static nb::object interned(const char* text) {
    return nb::steal(PyUnicode_InternFromString(text));
  }

  [[nodiscard]] std::int64_t task() const { return nb::cast<std::int64_t>(current_task()); }

  nb::object compat;
  nb::object current_task;
  nb::object current_node;
  nb::object queue_callback;
  nb::object version_of;
  nb::object storage_address;
  nb::object storage_use_count;  // None before PyTorch 2.2
  nb::object call_uncompiled;
  nb::object batch = interned("batch");
  nb::object lr = interned("lr");
  nb::object current = interned("current");
  nb::object has_buffers = interned("has_buffers");
  nb::object grad = interned("grad");
  nb::object is_sparse = interned("is_sparse");
  nb::object param_groups = interned("param_groups");
  nb::object params = interned("params");
  nb::object reductions = interned("reductions");
  nb::object requires_grad = interned("requires_grad");
  nb::object untyped_storage = interned("untyped_storage");
};

inline const Autograd& autograd() { return *Autograd::instance; }

/// Calls a method of the Python subclass that `self` is an instance of.
template <typename Self, typename... Arguments>
nb::object call_python(Self* self, const char* method, Arguments&&... arguments) {
  return autograd().call_uncompiled(nb::find(self), method, std::forward<Arguments>(arguments)...);
}

inline bool is_true(nb::handle object, nb::handle attribute) {
  return nb::getattr(object, attribute).is(Py_True);
}

}  // namespace roundel::python
