// What the watchdog needs to know of the program's threads, and only Python can tell.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/watchdog/status.hpp"

namespace roundel::python {

/// Needs the GIL. Call it before a thread submits or waits.
void classify_this_thread();

/// Takes the GIL.
watchdog::CallSite locate_caller();
/// The same for a wait that nothing may end, since it cannot keep its tensors alive.
watchdog::CallSite try_to_locate_caller() noexcept;

}  // namespace roundel::python
