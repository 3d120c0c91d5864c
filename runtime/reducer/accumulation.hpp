// Gradient accumulation: the backward passes that do not end with a reduction.
#pragma once

#include <cstddef>
#include <optional>

namespace roundel::reducer {

/// Whether scaling by `factor` is a division by a small count, or by a loss scale, which is a power
/// of two. A member may divide its unreduced gradients like that, even by a number of its own.
/// Clipping unreduced gradients is a mistake, and the factor is the only way to tell it from a
/// division.
bool is_plain_division(double factor);

/// Counts an optimizer's passes since its last sync, and says which pass is to reduce. A plain
/// value.
struct Accumulation {
  [[nodiscard]] bool next_pass_reduces() const {
    // A restored loop may have lost its own count, and then may clip and step after any pass.
    return !is_suspended && (passes + 1 >= passes_per_step || syncs_since_restore.value_or(0) > 0);
  }
  /// Takes the count from a checkpoint.
  void restore(std::size_t count) {
    passes = count;
    syncs_since_restore.reset();
    if (count > 0 && count < passes_per_step) syncs_since_restore = 0;
  }
  void end_with_sync() {
    passes = 0;
    if (syncs_since_restore) ++*syncs_since_restore;
  }

  std::size_t passes_per_step = 1;
  std::size_t passes = 0;
  bool is_suspended = false;  // by no_sync()
  /// By how much the program has scaled unreduced gradients since the last step, plain divisions
  /// aside. It is infinite after a change that no factor can make right.
  double growth = 1;
  /// It is set from a restore that was part-way through an accumulation, until the next step.
  std::optional<std::size_t> syncs_since_restore{};
};

}  // namespace roundel::reducer
