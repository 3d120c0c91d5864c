// Tests of the launcher's messages, and of the listener that first receives them.
#include <chrono>
#include <numeric>

#include "launcher/job/listener.hpp"
#include "launcher/job/rendezvous.hpp"
#include "launcher/system/network.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {

TEST_CASE("the listener admits only a client that knows the secret") {
  Listener listener({}, true);
  std::vector<Connection> clients;
  for (const std::string& secret : {listener.connect_info().greeting, std::string(),
                                    std::string(9999, 'x'), listener.connect_info().secret}) {
    Hello hello;
    hello.rank = static_cast<int>(clients.size());
    clients.emplace_back(start_connecting(kLoopback, listener.connect_info().port));
    clients.back().send(MessageKind::kSecret, secret);
    clients.back().send(MessageKind::kHello, hello.encode());
  }
  std::vector<int> admitted;
  const Listener::Admit admit = [&](const Connection& /*connection*/, const Hello& hello) {
    admitted.push_back(hello.rank);
  };
  for (bool is_busy = true; is_busy;) {
    Poll poll;
    listener.watch(poll, admit);
    is_busy = poll.wait_until(now() + std::chrono::milliseconds(admitted.empty() ? 10'000 : 50));
  }
  CHECK(admitted == std::vector{3});
}

}  // namespace roundel::launcher
