// Tests of when the ranks of a failed job get their signals.
#include <utility>

#include "launcher/rank/wind_down.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

/// The milliseconds at which SIGTERM and SIGKILL come, for work between `from` and `until`.
std::pair<int, int> signal_times(int from, int until, int grace = 10'000) {
  using std::chrono::milliseconds;
  WindDown wind_down(Time(), milliseconds(3500), milliseconds(grace));
  int terminated = -1;
  for (int time = 0;; time += 100) {
    const int due = wind_down.take_due(from <= time && time < until, Time(milliseconds(time)));
    if (due == SIGKILL) return {terminated, time};
    if (due == SIGTERM) CHECK(std::exchange(terminated, time) == -1);
  }
}

}  // namespace

TEST_CASE("work under way puts off a rank's end, by a grace period for each signal") {
  CHECK(signal_times(0, 0) == std::pair(500, 3500));
  CHECK(signal_times(0, 6000) == std::pair(6000, 7000));
  CHECK(signal_times(600, 6000) == std::pair(500, 6000));
  CHECK(signal_times(0, 99'000) == std::pair(10'000, 20'000));
  CHECK(signal_times(0, 12'000) == std::pair(10'000, 12'000));
  CHECK(signal_times(600, 99'000) == std::pair(500, 10'500));
  CHECK(signal_times(0, 99'000, 0) == std::pair(0, 100));
}

}  // namespace roundel::launcher
