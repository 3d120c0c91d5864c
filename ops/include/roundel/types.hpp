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

/// How the ranks' tensors are combined. The first six have Horovod's numbers, which Python programs
/// see as plain integers. The bitwise ones are for integers and bool, in host memory.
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

/// An argument or a setting is wrong. Nothing was sent, and the call can be corrected and repeated.
class ROUNDEL_API UsageError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// An operation could not be carried out: the ranks disagreed about it, or one of them is gone.
class ROUNDEL_API CollectiveError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A call came before init() or after shutdown().
class ROUNDEL_API NotInitializedError : public CollectiveError {
 public:
  using CollectiveError::CollectiveError;
};

}  // namespace roundel
