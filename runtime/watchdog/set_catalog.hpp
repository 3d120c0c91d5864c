// How sets of ranks travel in the watchdog's answers.
//
// A set of few runs is sent in full. Any other, such as that of the even ranks, would make every
// member's answer as long as the job is large. So only its key is sent, and the asker fetches the
// set once, from one of the ranks that have named it.
#pragma once

#include <map>
#include <vector>

#include "runtime/base/shared_ranks.hpp"

namespace roundel::watchdog {

/// The long sets that an asker knows. One thread at a time.
class SetCatalog {
 public:
  static void encode(const SharedRanks& ranks, std::string& bytes);
  /// Returns an empty set in place of one that is not known, and adds its key to `unknown`.
  SharedRanks decode(wire::Reader& reader, std::vector<SharedRanks::Key>& unknown) const;

  void add(const SharedRanks& ranks);

 private:
  std::map<SharedRanks::Key, SharedRanks> sets_;
};

}  // namespace roundel::watchdog
