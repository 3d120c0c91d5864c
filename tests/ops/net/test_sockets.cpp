// The transport over Unix sockets and its rendezvous, with a thread for each rank.
#include <doctest/doctest.h>
#include <unistd.h>

#include <barrier>
#include <list>
#include <numeric>

#include "ops/net/socket_transport.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

/// Runs `body` on each rank of a new job.
void with_rendezvous(std::size_t size,
                     const std::function<void(net::SocketRendezvous&, int)>& body) {
  static int jobs = 0;
  const std::string job = std::to_string(getpid()) + " " + std::to_string(++jobs);
  run_threads(size, [&](std::size_t rank) {
    net::SocketRendezvous rendezvous(job, static_cast<int>(rank));
    body(rendezvous, static_cast<int>(rank));
  });
}

void wait_for(Transfer& transfer) {
  while (!transfer.finished()) std::this_thread::yield();
}

std::vector<int> counting_from(int first, std::size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

}  // namespace

TEST_CASE("messages over sockets match their receives by tag and in order, at any size") {
  const std::vector<std::size_t> counts{0, 1, 300'000, 2};  // the third fills a socket's buffer
  with_rendezvous(3, [&](net::SocketRendezvous& rendezvous, int rank) {
    const auto transport = net::make_socket_transport(rendezvous.meet({0, 1, 2}, {}));
    const int to = (rank + 1) % 3;
    const int from = (rank + 2) % 3;
    std::list<std::vector<int>> sent;
    std::list<std::vector<int>> received;
    std::vector<std::unique_ptr<Transfer>> transfers;
    for (const int tag : {1, 2}) {
      for (const std::size_t count : counts) {
        const auto& numbers = sent.emplace_back(counting_from(10 * rank + tag, count));
        transfers.push_back(transport->send(to, tag, std::as_bytes(std::span(numbers))));
        transfers.push_back(transport->receive(
            from, 3 - tag, std::as_writable_bytes(std::span(received.emplace_back(count)))));
      }
    }
    for (; !transfers.empty(); transfers.pop_back()) wait_for(*transfers.back());
    for (const int tag : {2, 1}) {
      for (const std::size_t count : counts) {
        CHECK((received.front() == counting_from(10 * from + tag, count)));
        received.pop_front();
      }
    }
  });
}

TEST_CASE("what a rank sent before it exited arrives, and a wait for more names it") {
  with_rendezvous(2, [](net::SocketRendezvous& rendezvous, int rank) {
    const auto transport = net::make_socket_transport(rendezvous.meet({0, 1}, {}));
    std::array<std::byte, 1> last_word{static_cast<std::byte>(rank)};
    if (rank == 1) {
      transport->send_oob(OobQueue::kTrace, 0, "goodbye");
      return wait_for(*transport->send(0, 5, last_word));
    }
    CHECK_THROWS_WITH(wait_for(*transport->receive(1, 6, last_word)),
                      doctest::Contains("rank 1 died"));
    CHECK(transport->probe(1, 5) == 1);
    wait_for(*transport->receive(1, 5, last_word));
    CHECK(last_word[0] == std::byte{1});
    CHECK(!transport->receive_oob(OobQueue::kWatchdog));
    CHECK(transport->receive_oob(OobQueue::kTrace).value_or(OobMessage()).text == "goodbye");
    CHECK_NOTHROW(transport->send_oob(OobQueue::kTrace, 1, "too late"));
  });
}

TEST_CASE("ranks meet again in any order and grouping, but not once one has exited") {
  std::barrier all(4);
  with_rendezvous(4, [&](net::SocketRendezvous& rendezvous, int rank) {
    for (int round = 0; round < 20; ++round) {
      CHECK(net::make_socket_transport(rendezvous.meet({3, 2, 1, 0}, {}))->rank() == 3 - rank);
      const std::vector half{rank % 2, rank % 2 + 2};
      CHECK(net::make_socket_transport(rendezvous.meet(half, {}))->rank() == rank / 2);
      all.arrive_and_wait();  // as the rest of init() does
    }
    // Rank 0 then waits for a higher rank, and rank 3 for a lower one.
    if (rank == 1 || rank == 2) return;
    const char* const cause = rank == 0 ? "rank 2 has exited" : "rank 1 has exited";
    CHECK_THROWS_WITH(rendezvous.meet({rank % 2, rank % 2 + 2}, {}), doctest::Contains(cause));
  });
}

}  // namespace roundel::test
