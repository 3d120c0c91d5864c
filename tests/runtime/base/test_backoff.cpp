// How long a waiting thread sleeps between polls.
#include <doctest/doctest.h>

#include "runtime/base/backoff.hpp"

namespace roundel::test {

TEST_CASE("the polls of a round add a small share of the wait, however many hops it has") {
  using namespace std::chrono_literals;
  for (const int hops : {1, 4, 13}) {
    const auto slept = [hops](const Backoff& backoff, Clock::duration waited) {
      return hops * backoff.sleep_after(waited, static_cast<std::size_t>(hops));
    };
    CHECK(slept(kCallerBackoff, 40ms) == 0ms);
    CHECK(slept(kCallerBackoff, 64ms) > 0ms);
    CHECK(slept(kCallerBackoff, 64ms) <= 1ms);
    CHECK(slept(kCoordinatorBackoff, 8ms) <= 1ms);
  }
}

}  // namespace roundel::test
