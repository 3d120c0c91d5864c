// All that negotiation knows of an operation.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace roundel {

enum class Kind : std::uint8_t {
  kAllreduce,
  kBroadcast,
  kAllgather,
  kAlltoall,
  kReducescatter,
  kBarrier,
  kChangeSets,
  kJoin,
};

inline constexpr std::array<std::string_view, 8> kKindNames{"allreduce",
                                                            "broadcast",
                                                            "allgather",
                                                            "alltoall",
                                                            "reducescatter",
                                                            "barrier",
                                                            "change of process sets",
                                                            "join"};

/// All but kJoin, which negotiation does not match but counts.
inline constexpr std::size_t kMatchedKinds = kKindNames.size() - 1;

constexpr std::string_view name_of(Kind kind) { return kKindNames[static_cast<std::size_t>(kind)]; }

/// Belongs to the Negotiator from add() until a verdict returns it.
struct Proposal {
  Kind kind = Kind::kBarrier;
  /// What it matches by, such as "allreduce 'loss'". Empty for an unnamed operation, which matches
  /// by its place among the unnamed ones of its kind, and gets a key only if it must be announced.
  std::string key;
  /// What the ranks must agree on. Its first byte is the kind.
  std::string signature;
  /// Set by the Negotiator: an unnamed operation's place, from 1.
  std::uint64_t ordinal = 0;

  /// An unnamed operation's key never recurs, but its signature does.
  [[nodiscard]] const std::string& cache_key() const { return ordinal == 0 ? key : signature; }

  /// The key, or what it would be.
  [[nodiscard]] std::string title() const {
    if (!key.empty()) return key;
    if (kind == Kind::kJoin) return "join";
    const std::string unnamed = "unnamed " + std::string(name_of(kind));
    return ordinal == 0 ? unnamed : unnamed + " #" + std::to_string(ordinal);
  }
};

}  // namespace roundel
