// The reducer's part of roundel._core.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

void define_reducer(nanobind::module_& module);

}  // namespace roundel::python
