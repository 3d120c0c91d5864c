// Sees a framework's tensor through DLPack or the buffer protocol, with no framework header.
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

enum class Access : std::uint8_t { kRead, kWrite };

struct ImportedTensor {
  TensorView view;
  int device = kHost;
};

/// `object` is a tensor; or a tuple of one and the name of the dtype that its bits really have; or
/// a list of one and the owner of its memory. Throws UsageError for what cannot be used.
ImportedTensor import_tensor(nb::handle object, Access access, Keepalive& keepalive);

/// For an output, which must be on the `device` of its input.
TensorView import_on(int device, nb::handle object, Keepalive& keepalive);

nb::dlpack::dtype dlpack_type_of(DType dtype);

}  // namespace roundel::python
