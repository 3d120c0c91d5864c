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
/// Like locate_caller(), but never throws. It is for waits that must not end early, because the
/// framework would then free tensors that are still in use.
watchdog::CallSite try_to_locate_caller() noexcept;

}  // namespace roundel::python
