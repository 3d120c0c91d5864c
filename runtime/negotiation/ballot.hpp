// The ballot: what a rank sends in a round of negotiation. negotiator.hpp has the protocol.
#pragma once

#include <array>

#include "runtime/base/claims.hpp"
#include "runtime/negotiation/piggyback.hpp"

namespace roundel {

/// Whether a rank's program is blocked in a wait. kStillWaiting means that it is in the same wait
/// as in the previous round, which found all members waiting. See StalemateDetector.
enum class WaitState : std::uint8_t { kRunning, kWaiting, kStillWaiting };

/// Why a rank is closing a process set. Of several reasons, the one listed last wins.
enum class Departure : std::uint8_t { kNone, kShutdown, kRemoval, kFailure };

/// One rank's contribution to a round, or the total of many merged. Each field's comment starts
/// with the operation that merges it. One thread at a time.
class Ballot final : public Mergeable {
 public:
  void encode(std::string& bytes) const override;
  void merge(std::string_view encoded) override;

  /// Whether the merged ballot changes nothing: no operation is ready or new.
  [[nodiscard]] bool is_quiet() const;

  /// AND. A bit for each cache index whose named operation is pending. It has no trailing zero
  /// words.
  std::vector<std::uint64_t> named;
  /// Common prefix. For each kind, the cache indices of the oldest unnamed operations. Merging cuts
  /// a list to the shortest, and writes kNotCached where the ranks' entries differ.
  std::array<std::vector<CacheIndex>, kMatchedKinds> unnamed;
  /// Union. Operations that are not in the cache: their keys, with each rank's signature.
  Claims announced;
  /// Union. Ranks that have called join() since their last ballot.
  RankSet joining;
  /// Union. Ranks that are closing this process set.
  RankSet leaving;
  /// Maximum. Why those ranks are closing it.
  Departure departure = Departure::kNone;
  /// Maximum. The error message, if `departure` is kFailure.
  std::string failure;
  /// Minimum. So it is kRunning unless every member is blocked.
  WaitState wait_state = WaitState::kRunning;
  /// OR. Whether a waiting rank would defer its wait to end a stalemate.
  bool can_defer = false;
  /// Maximum, but 0 if any member's is. The time that is proposed for this round's NCCL launch: see
  /// LaunchOrder.
  std::uint64_t launch_time = 0;
  /// The operation's own reduction. The data of one small operation, while all carry the same one.
  Piggyback piggyback;
};

}  // namespace roundel
