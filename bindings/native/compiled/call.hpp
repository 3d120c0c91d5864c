// The code that TensorFlow's kernel and XLA's handler share. Neither of them holds the GIL.
#pragma once

#include "runtime/api/runtime.hpp"

namespace roundel::compiled {

/// A collective in a graph, parsed from the JSON that roundel/_compiled.py writes.
struct Call {
  /// Throws UsageError if the text is not such JSON.
  static Call parse(std::string_view json);

  Request request;         // its operands have only their labels
  bool is_scoped = false;  // whether the operation takes the full name of its graph node
};

/// Options for a wait inside a graph's executor. Other nodes, or the program itself, may still be
/// computing the input of a collective that a peer waits for. So the rank counts as blocked only
/// after several of the watchdog's grace periods.
WaitOptions executor_wait_options(const Runtime& runtime);

/// Returns this rank's GPU, and throws if the framework has made another one current for its
/// kernel.
int checked_gpu(GpuBinding& binding);

/// An error code. TensorFlow and XLA use the same numbers.
enum class Code : std::uint8_t {
  kOk = 0,
  kUnknown = 2,
  kInvalidArgument = 3,
  kFailedPrecondition = 9,
};

/// The outcome of a collective, in the form that both frameworks take.
struct Status {
  Code code = Code::kOk;
  std::string message;
};

/// Converts the outcome of a finished operation, or an exception, to a Status.
Status status_of(const Operation& operation);
Status status_of(const std::exception& error);

/// A framework's number for each of kDTypes.
using DTypeCodes = std::array<int, kDTypes.size()>;
TensorView row_major_view(void* data, int code, const DTypeCodes& codes,
                          std::vector<std::int64_t> shape);

/// Copies the result of an allgather, alltoall or reducescatter in host memory.
void copy_result(const OperationResult& result, void* destination);

}  // namespace roundel::compiled
