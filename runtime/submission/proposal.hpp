// The kinds of operation, and the part of an operation that negotiation sees.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace roundel {

/// What an operation does. kChangeSets adds or removes a process set.
enum class Kind : std::uint8_t {
  kAllreduce,
  kBroadcast,
  kAllgather,
  kAlltoall,
  kReducescatter,
  kBarrier,
  kChangeSets,
  kJoin,
  kSend,
  kReceive,
};

inline constexpr std::array<std::string_view, 10> kKindNames{"allreduce",
                                                             "broadcast",
                                                             "allgather",
                                                             "alltoall",
                                                             "reducescatter",
                                                             "barrier",
                                                             "change of process sets",
                                                             "join",
                                                             "send",
                                                             "receive"};

/// The number of kinds that negotiation matches across ranks. It only counts kJoin, and never sees
/// a send or a receive.
inline constexpr auto kMatchedKinds = static_cast<std::size_t>(Kind::kJoin);

constexpr bool is_point_to_point(Kind kind) {
  return kind == Kind::kSend || kind == Kind::kReceive;
}

constexpr std::string_view name_of(Kind kind) { return kKindNames[static_cast<std::size_t>(kind)]; }

/// The index of an entry in the OperationCache. Index 0 is never used, and means "not known to
/// every rank".
using CacheIndex = std::uint32_t;
inline constexpr CacheIndex kNotCached = 0;

/// What negotiation needs to match an operation across ranks. It belongs to the Negotiator from
/// add() until a verdict returns it.
struct Proposal {
  Kind kind = Kind::kBarrier;
  /// The name that ranks match the operation by, such as "allreduce 'loss'". It is empty for an
  /// unnamed operation, which matches by its position among the unnamed ones of its kind, and gets
  /// a key only if it must be announced.
  std::string key;
  /// What the ranks must agree on. Its first byte is the kind.
  std::string signature;
  /// An unnamed operation's position among those of its kind, from 1. The Negotiator sets it.
  std::uint64_t ordinal = 0;
  /// Where the cache last had this very key and signature, and that entry's serial number. It
  /// spares a persistent operation the search.
  CacheIndex cache_index = kNotCached;
  std::uint64_t cache_serial = 0;

  /// What the operation is cached under. An unnamed one's key never recurs, but its signature does.
  [[nodiscard]] const std::string& cache_key() const { return ordinal == 0 ? key : signature; }

  /// The operation's name in messages: its key, or the key that it would be announced under.
  [[nodiscard]] std::string title() const {
    if (!key.empty()) return key;
    if (kind == Kind::kJoin) return "join";
    const std::string unnamed = "unnamed " + std::string(name_of(kind));
    return ordinal == 0 ? unnamed : unnamed + " #" + std::to_string(ordinal);
  }
};

}  // namespace roundel
