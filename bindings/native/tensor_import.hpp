// Imports a framework's tensor through DLPack or the buffer protocol, with no framework header.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "runtime/submission/request.hpp"

namespace roundel::python {

namespace nb = nanobind;

/// Keeps imported memory alive. Copy and destroy it only with the GIL: exporters' deleters need it.
struct Keepalive {
  std::vector<nb::object> objects;
  std::vector<nb::ndarray<nb::ro>> arrays;
};

/// Whether the runtime will write to an imported tensor.
enum class Access : std::uint8_t { kRead, kWrite };

/// A tensor's memory and layout, and the GPU that it is on, if any.
struct ImportedTensor {
  TensorView view;
  int device = kHost;
};

/// Describes `object`, which is one of: a tensor; a tuple (tensor, dtype name), for bits that are
/// exported under another dtype; or a list [tensor, owner of its memory]. Throws UsageError if it
/// cannot be sent.
ImportedTensor import_tensor(nb::handle object, Access access, Keepalive& keepalive);

/// Imports an output tensor, which must be on the `device` of its input.
TensorView import_on(int device, nb::handle object, Keepalive& keepalive);

nb::dlpack::dtype dlpack_type_of(DType dtype);

}  // namespace roundel::python
