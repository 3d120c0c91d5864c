// A set of ranks that is cheap to copy and to compare.
#pragma once

#include <functional>
#include <memory>

#include "runtime/base/rank_set.hpp"

namespace roundel {

/// An immutable RankSet that its copies share, with a 64-bit hash that is the same on every rank.
/// It lets code that meets one large set for each rank do its work on that set only once.
class SharedRanks {
 public:
  using Key = std::uint64_t;

  SharedRanks() = default;
  explicit SharedRanks(RankSet ranks) {
    std::string bytes;
    ranks.encode(bytes);
    key_ = std::hash<std::string>()(bytes);
    ranks_ = std::make_shared<const RankSet>(std::move(ranks));
  }

  [[nodiscard]] Key key() const { return key_; }
  const RankSet& operator*() const {
    static const RankSet none;
    return ranks_ ? *ranks_ : none;
  }
  const RankSet* operator->() const { return &**this; }

 private:
  std::shared_ptr<const RankSet> ranks_;
  Key key_ = 0;
};

}  // namespace roundel
