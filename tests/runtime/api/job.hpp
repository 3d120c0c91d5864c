// The fixture of the tests of the public C++ interface.
#pragma once

#include <roundel/roundel.hpp>

namespace roundel::test {

/// A fixture that runs init() and shutdown() around each case, which also shows that init() works
/// again after shutdown().
struct Job {
  Job() {
    roundel::init();
    rank = roundel::rank();
    size = roundel::size();
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { roundel::shutdown(); }

  [[nodiscard]] int rank_sum() const { return size * (size - 1) / 2; }

  int rank;
  int size;
};

}  // namespace roundel::test
