// The collectives of roundel._core, and the handle that they return.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

void define_collectives(nanobind::module_& module);

}  // namespace roundel::python
