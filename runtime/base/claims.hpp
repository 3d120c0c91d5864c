// Who says what: the form in which ranks compare new operations, settings and failures.
#pragma once

#include <map>

#include "ops/control_channel.hpp"
#include "runtime/base/rank_set.hpp"

namespace roundel {

/// Each distinct value, with the ranks that claim it.
using Variants = std::map<std::string, RankSet, std::less<>>;

/// The variants of each subject. Equal claims collapse as they merge. A plain value.
class Claims final : public Mergeable {
 public:
  void add(std::string_view subject, std::string_view value, const RankSet& ranks);

  void encode(std::string& bytes) const override;
  void merge(std::string_view encoded) override;
  void merge(wire::Reader& reader);

  std::map<std::string, Variants, std::less<>> subjects;
};

/// Such as "rank 0 has a; ranks 1-3 have b", by lowest rank, cut short if there are many.
std::string describe(const Variants& variants, std::string_view singular_verb,
                     std::string_view plural_verb);

}  // namespace roundel
