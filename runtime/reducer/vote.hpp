// What each member says in a sync: see sync.hpp.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "runtime/reducer/parameter.hpp"

namespace roundel::reducer {

/// A hash on which the members must agree. It travels with its complement, so that a maximum over
/// the members also gives their minimum. A member that leaves it unset agrees with any.
struct SharedHash {
  static constexpr std::int32_t kAllBits = std::numeric_limits<std::int32_t>::max();

  static SharedHash of(std::optional<std::int64_t> hash) {
    if (!hash) return {};
    const auto bits = static_cast<std::int32_t>(*hash & kAllBits);
    return {bits, kAllBits - bits};
  }
  [[nodiscard]] bool differs() const { return bits > kAllBits - complement; }

  std::int32_t bits = 0;
  std::int32_t complement = 0;
};

/// Converts a bool to a field of StepStatus.
constexpr std::int32_t flag(bool is_set) { return is_set ? 1 : 0; }

/// Where a member is in its step. Every field is merged by taking the maximum, so a flag says that
/// some member has set it, and a member that has joined changes nothing.
struct StepStatus {
  std::int32_t ended_backward = 0;
  std::int32_t failed = 0;    // its backward pass raised after a bucket had left
  std::int32_t joining = 0;   // it hands over unreduced gradients before join()
  std::int32_t stepping = 0;  // it is in step(). Only such a member sets the fields below

  /// Whether a backward pass has ever reached this optimizer, on any member. If not, the program
  /// writes its gradients itself, perhaps without changing their stamps, so no gradient is treated
  /// as a total that it has kept.
  std::int32_t has_run_backward = 0;
  std::int32_t has_unreduced = 0;      // it has gradients that no sync has seen
  std::int32_t replaced_totals = 0;    // it has put other tensors in place of reduced ones
  std::int32_t changed_totals = 0;     // it has changed reduced ones in place
  std::int32_t changed_unreduced = 0;  // it has changed its own ones, and not by a plain division
  /// It holds totals, perhaps clipped by now. If another member runs one more pass, it sends zeros
  /// in their place: see Carry.
  std::int32_t withholds = 0;
  /// It has done that already in this step, so its totals lack its own share. It sends zeros in any
  /// later sync, and needs another member's gradients in the end.
  std::int32_t is_behind = 0;

  /// This field and `leads` hold (group size - group rank), so that the maximum identifies the
  /// lowest member that has set the field. 0 means that none has.
  std::int32_t is_not_behind = 0;
  /// Its last pass is one that others skipped, for this optimizer or for another. So it may have
  /// clipped gradients that they have not.
  std::int32_t leads = 0;

  SharedHash rates{};  // of the learning rates
  SharedHash batch{};  // of the batch's place in the data
};

/// The forms that the members' gradients of one parameter have. Both are false if none has used it.
struct Forms {
  static Forms of(Form form) { return {form == Form::kDense, form == Form::kSparse}; }

  bool dense = false;
  bool sparse = false;
};

/// One member's vote, or the maximum of all. It is small enough to ride with its ballot.
struct Vote {
  StepStatus status;
  std::vector<Forms> forms;  // of each parameter that the sync reduces
};

/// The members that have sent zeros in place of totals. It is merged by a sum.
struct Withheld {
  std::int32_t members = 0;
  std::int32_t first_member = 0;  // 1 if the lowest member is among them
};

}  // namespace roundel::reducer
