// What the watchdog needs to know of the program's threads, and only Python can tell.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/watchdog/status.hpp"

namespace roundel::python {

/// Tells the watchdog if this thread is a framework's helper, and not one of the program's. Call
/// it, with the GIL, before a thread submits or waits.
void classify_this_thread();

/// Finds the line of the user's program that is waiting. It acquires the GIL.
watchdog::CallSite locate_caller();
/// The same, for a wait that no exception may end because it cannot keep its tensors alive.
watchdog::CallSite try_to_locate_caller() noexcept;

}  // namespace roundel::python
