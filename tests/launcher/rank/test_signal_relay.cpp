// Tests of merging the copies of a signal.
#include <csignal>

#include "launcher/rank/signal_relay.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {

TEST_CASE("copies of a signal become one, and none if the rank has had it directly") {
  SignalRelay relay;
  Time time{};
  for (const int number : {SIGUSR1, SIGUSR1, SIGTERM}) relay.request(number, time);
  CHECK(relay.take_due(time).empty());
  relay.note_delivery(SIGTERM, time);
  CHECK(relay.take_due(time = relay.next_due()) == std::vector{SIGUSR1});
  relay.request(SIGUSR1, time);
  CHECK(relay.next_due() == kNever);
  for (const int number : {SIGUSR1, SIGTERM})
    relay.request(number, time += SignalRelay::kDuplicateWindow);
  CHECK(relay.take_due(kNever) == std::vector{SIGUSR1});
}

}  // namespace roundel::launcher
