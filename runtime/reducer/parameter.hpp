// A parameter as a Reducer sees it. The framework owns the tensors, and implements this interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace roundel::reducer {

class Reducer;

enum class Form : std::uint8_t { kAbsent, kDense, kSparse };

/// Identifies a gradient's tensor and its version counter, so that a change can be detected without
/// reading the gradient.
struct Stamp {
  std::uint64_t identity = 0;  // 0 for no gradient. No two tensors of a parameter have the same
  std::uint64_t version = 0;

  bool operator==(const Stamp&) const = default;
};

/// What Carry knows of a gradient.
struct CarryNote {
  enum class Holds : std::uint8_t {
    kOwn,          // nothing that is known to have been reduced
    kTotal,        // a total
    kCopiedTotal,  // a total that a pass may be about to add to, and so there is a copy
    kTotalAndOwn,  // a total, of which there is a copy, plus this member's additions
  };

  Holds holds = Holds::kOwn;
  std::uint64_t identity = 0;  // of the tensor that the total is in
  /// Until a step has used the total, a change to it is taken to be the same on every member, as
  /// clipping is. After that, a change means that the program has written a new gradient over it.
  std::optional<std::uint64_t> version_at_step{};
};

/// One parameter and its gradient. Several Reducers may have it, since optimizers can share
/// parameters. Reducer's threading rule applies.
class Parameter {
 public:
  virtual ~Parameter() = default;

  virtual Form form() = 0;
  virtual Stamp stamp() = 0;

  /// Has the framework call Reducer::before_accumulation() for it from now on. That costs time, so
  /// it is asked for only where it is needed.
  virtual void announce_accumulations() = 0;
  /// Moves the gradient to memory of its own, if a tensor that backward is yet to read shares it.
  virtual void unshare() = 0;
  /// Gives the program a copy of the gradient, and leaves the original to an operation in flight.
  virtual void abandon() = 0;
  /// Makes the tensor that was sent in place of an absent gradient the gradient.
  virtual void adopt_stand_in() = 0;
  virtual void set_to_zero() = 0;
  virtual bool is_zero() = 0;

  /// Save a copy of the gradient, add `factor` times that copy to the gradient, and free the copy.
  virtual void keep_copy() = 0;
  virtual void add_copy(double factor) = 0;
  virtual void drop_copy() = 0;

  /// The framework sets this once all members have seen the gradient to be sparse. Buckets then
  /// leave it out.
  bool is_sparse = false;

  /// The Reducer that is told of its accumulations, and its index there. There is only one, since
  /// two would reduce the same memory at once. Only Reducers set these three fields.
  Reducer* owner = nullptr;
  std::size_t index = 0;
  CarryNote carry;
};

}  // namespace roundel::reducer
