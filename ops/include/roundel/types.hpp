// The element types, reductions and errors that every layer shares.
#pragma once

#include <cstdint>
#include <stdexcept>

#define ROUNDEL_API __attribute__((visibility("default")))

namespace roundel {

/// The element type of a tensor.
enum class DType : std::uint8_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

/// How a reduction combines the ranks' tensors, element by element. kAverage divides the sum by the
/// size of the process set. kAdasum is Horovod's adaptive sum, for allreduce on floating-point
/// tensors. The bitwise ops take integers and bool in host memory. The first six have the same
/// values as Horovod's constants, which Python programs see as plain integers.
enum class ReduceOp : std::uint8_t {
  kAverage,
  kSum,
  kAdasum,
  kMin,
  kMax,
  kProduct,
  kBitwiseAnd = 16,
  kBitwiseOr,
  kBitwiseXor,
};

/// Thrown when an argument or a setting is wrong. Nothing has been sent, so the call can be
/// corrected and repeated.
class ROUNDEL_API UsageError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// Thrown when an operation cannot be carried out: the ranks disagree about it, they are
/// deadlocked, or a rank, a GPU or the network has failed. The message names the operation and the
/// ranks.
class ROUNDEL_API CollectiveError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Thrown by a call that is made before init() or after shutdown().
class ROUNDEL_API NotInitializedError : public CollectiveError {
 public:
  using CollectiveError::CollectiveError;
};

}  // namespace roundel
