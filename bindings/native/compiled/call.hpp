// What TensorFlow's kernel and XLA's handler share. Neither holds the GIL.
#pragma once

#include "runtime/api/runtime.hpp"

namespace roundel::compiled {

/// A collective as roundel/_compiled.py writes it into a graph. Immutable.
struct Call {
  /// Throws UsageError if the text is something else.
  static Call parse(std::string_view json);

  Request request;  // its operands have only their labels
  bool is_scoped = false;
};

/// The executor, or the program beside it, may still be working towards a collective that a peer
/// waits for. So the rank counts as blocked only after several times the watchdog's grace.
WaitOptions executors_wait(const Runtime& runtime);

/// TensorFlow and XLA number their errors alike.
enum class Code : std::uint8_t {
  kOk = 0,
  kUnknown = 2,
  kInvalidArgument = 3,
  kFailedPrecondition = 9,
};

struct Status {
  Code code = Code::kOk;
  std::string message;
};

/// The operation must be done.
Status status_of(const Operation& operation);
Status status_of(const std::exception& error);

/// `codes` are the framework's numbers for kDTypes.
using DTypeCodes = std::array<int, kDTypes.size()>;
TensorView row_major_view(void* data, int code, const DTypeCodes& codes,
                          std::vector<std::int64_t> shape);

/// Copies the result of an allgather, alltoall or reducescatter in host memory.
void copy_result(const Result& result, void* destination);

}  // namespace roundel::compiled
