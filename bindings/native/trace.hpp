// The timeline's switches, and what a framework's probe tells the report.
#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

void define_tracing(nanobind::module_& module);

}  // namespace roundel::python
