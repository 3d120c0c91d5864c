// One rank's vote in a round of negotiation, or many merged.
#pragma once

#include <array>

#include "runtime/base/claims.hpp"
#include "runtime/submission/proposal.hpp"

namespace roundel {

/// An entry of the cache. Slot 0 is never used, and stands for "not known to every rank".
using CacheIndex = std::uint32_t;
inline constexpr CacheIndex kNotCached = 0;

/// Whether a rank's program is blocked in a wait; see stalemate.hpp.
enum class Stance : std::uint8_t { kRunning, kWaiting, kStillWaiting };

enum class Departure : std::uint8_t { kNone, kShutdown, kRemoval, kFailure };

/// A plain value. The comments say how each part merges.
class Ballot final : public Mergeable {
 public:
  void encode(std::string& bytes) const override;
  void merge(std::string_view encoded) override;

  /// Whether the merged ballot changes nothing: no operation is ready or new.
  [[nodiscard]] bool is_quiet() const;

  /// AND. A bit for each slot whose named operation is pending; no trailing zero words.
  std::vector<std::uint64_t> named;
  /// By kind, the slots of the oldest unnamed operations: cut to the shortest, and kNotCached where
  /// they differ.
  std::array<std::vector<CacheIndex>, kMatchedKinds> unnamed;
  /// Union. Operations that are not in the cache: their keys, with each rank's signature.
  Claims announced;
  /// Union. Ranks that have joined since their last ballot.
  RankSet joining;
  /// Union. Ranks that are closing this process set.
  RankSet leaving;
  /// Maximum. Why they are.
  Departure departure = Departure::kNone;
  /// Maximum. With kFailure, the words for it.
  std::string failure;
  /// Minimum.
  Stance stance = Stance::kRunning;
  /// OR. Whether a waiting rank would give way in a stalemate.
  bool can_defer = false;
};

}  // namespace roundel
