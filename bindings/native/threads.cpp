#include "bindings/native/threads.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <utility>

#include "runtime/watchdog/submitters.hpp"

namespace roundel::python {
namespace {

nanobind::object ask_callers_module(const char* function) {
  return nanobind::module_::import_("roundel._callers").attr(function)();
}

}  // namespace

void classify_this_thread() {
  thread_local bool is_classified = false;
  if (std::exchange(is_classified, true)) return;
  if (nanobind::cast<bool>(ask_callers_module("is_helper"))) watchdog::become_helper_thread();
}

watchdog::CallSite locate_caller() {
  const nanobind::gil_scoped_acquire gil;
  auto [line, guard] =
      nanobind::cast<std::pair<std::string, std::string>>(ask_callers_module("locate"));
  return {std::move(line), std::move(guard)};
}

watchdog::CallSite try_to_locate_caller() noexcept {
  try {
    return locate_caller();
  } catch (const std::exception&) {
    return {};
  }
}

}  // namespace roundel::python
