// Claims, the table in which ranks compare new operations, settings and errors.
#pragma once

#include <map>

#include "ops/control_channel.hpp"
#include "runtime/base/rank_set.hpp"

namespace roundel {

/// The distinct values that were sent for one key, each with the ranks that sent it.
using RanksByValue = std::map<std::string, RankSet, std::less<>>;

/// A key-value table gathered from all ranks. Each rank adds its own entries, and an exchange over
/// a ControlChannel merges them. Equal values collapse into one entry, so the table stays small
/// while the ranks agree. A plain value.
class Claims final : public Mergeable {
 public:
  void add(std::string_view key, std::string_view value, const RankSet& ranks);

  void encode(std::string& bytes) const override;
  void merge(std::string_view encoded) override;
  void merge(wire::Reader& reader);

  std::map<std::string, RanksByValue, std::less<>> by_key;
};

/// Lists who sent which value, such as "rank 0 has a; ranks 1-3 have b". The list is ordered by
/// lowest rank, and is cut short if it is long.
std::string describe(const RanksByValue& values, std::string_view singular_verb,
                     std::string_view plural_verb);

}  // namespace roundel
