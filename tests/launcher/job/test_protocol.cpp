// Tests of the launcher's messages, and of the listener that first receives them.
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>
#include <numeric>

#include "launcher/job/descriptor_budget.hpp"
#include "launcher/job/listener.hpp"
#include "launcher/job/rendezvous.hpp"
#include "launcher/system/network.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

/// NUL and all the other 255, which together are not UTF-8.
std::string every_byte() {
  std::string bytes(256, '\0');
  std::iota(bytes.begin(), bytes.end(), '\0');
  return bytes;
}

std::string repeated(std::string_view piece, int count) {
  std::string text;
  for (; count > 0; --count) text += piece;
  return text;
}

/// Runs the listener until it is idle, and returns the ranks that it has admitted. It waits long
/// for the first.
std::vector<int> ranks_admitted_by(Listener& listener) {
  std::vector<int> admitted;
  const Listener::Admit admit = [&](const Connection& /*connection*/, const Hello& hello) {
    admitted.push_back(hello.rank);
  };
  for (bool is_busy = true; is_busy;) {
    Poll poll;
    listener.watch(poll, admit);
    is_busy = poll.wait_until(now() + std::chrono::milliseconds(admitted.empty() ? 10'000 : 50));
  }
  return admitted;
}

bool is_closed_by_peer(Connection& connection) {
  for (bool is_busy = true; is_busy && !connection.has_ended();) {
    Poll poll;
    poll.on(connection.socket().get(), [&] { connection.read(); });
    is_busy = poll.wait_until(now() + std::chrono::seconds(10));
  }
  return connection.has_ended();
}

}  // namespace

TEST_CASE("every field of a message arrives unchanged, whatever its bytes") {
  const std::string odd = every_byte();
  const Environment variables{{odd, "\xFF"}, {"EMPTY", ""}, {"LONG", repeated(odd, 300)}};
  const Start start = Start::decode(
      Start{{"a", "", odd}, odd, variables, {"x", odd}, {3, 0}, false, 1, 2, 300, 4, true}
          .encode());
  CHECK(start.command == Words{"a", "", odd});
  CHECK(start.folder == odd);
  CHECK(start.variables == variables);
  CHECK(start.unset == Words{"x", odd});
  CHECK(start.gpus == std::vector{3, 0});
  CHECK(std::vector{start.allotted_cpus, start.grace_seconds, start.columns, start.rows} ==
        std::vector{1, 2, 300, 4});
  CHECK(!start.shares_cores);
  CHECK(start.errors_go_to_terminal);
  CHECK(Start::decode(Start().encode()).command.empty());

  const Hello hello = Hello::decode(Hello{"1.2", 3, 999'999, odd, 65535, {4, 5, 6}, true}.encode());
  CHECK(Words{hello.version, hello.host} == Words{"1.2", odd});
  CHECK(std::vector{hello.rank, hello.size, hello.free_port, hello.hardware.gpus,
                    hello.hardware.numa_nodes,
                    hello.hardware.cores} == std::vector{3, 999'999, 65535, 4, 5, 6});
  CHECK(hello.lacks_shared_folder);

  const RankExit report = RankExit::decode(RankExit{{7, 9}, true}.encode());
  CHECK(std::vector{report.exit.code, report.exit.signal} == std::vector{7, 9});
  CHECK(report.was_interrupted);
}

TEST_CASE("output crosses a connection unchanged, whatever its bytes") {
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const Connection sender{Descriptor(ends[0])};
  Connection receiver{Descriptor(ends[1])};
  for (const std::string& body : {every_byte(), std::string()}) {
    sender.send(MessageKind::kErrors, body);
    receiver.read();
    const Message message = receiver.next().value_or(Message{MessageKind::kExit, "none"});
    CHECK(message.kind == MessageKind::kErrors);
    CHECK(message.body == body);
  }
}

TEST_CASE("a body that is cut short, mistyped, deeply nested or oversized is refused") {
  const std::string whole = Hello().encode();
  for (std::size_t size = 0; size < whole.size(); ++size) {
    CHECK_THROWS_AS(Hello::decode(whole.substr(0, size)), LaunchError);
  }
  for (const std::string& body :
       {whole + "x",                                 // bytes after the end
        RankExit().encode(),                         // another kind of message
        repeated("\x91", 1'000'000),                 // arrays in arrays
        repeated("\x81\xA1k", 1'000'000),            // maps in maps
        std::string("\xDD\xFF\xFF\xFF\xFF\x01"),     // an array that claims four billion items
        std::string("\xC6\xFF\xFF\xFF\xFF\x01")}) {  // text that claims 4 GiB
    CHECK_THROWS_AS(Hello::decode(body), LaunchError);
  }
  std::string mistyped = RankExit{{}, true}.encode();
  mistyped.back() = '\x90';  // an empty array, in place of `true`
  CHECK_THROWS_AS(RankExit::decode(mistyped), LaunchError);
  Start oversized;
  oversized.gpus.resize(1 << 20);
  CHECK_THROWS_AS(Start::decode(oversized.encode()), LaunchError);
}

TEST_CASE("the listener admits only a client that knows the secret") {
  Listener listener({}, true, 8, Listener::room_for(8));
  std::vector<Connection> clients;
  for (const std::string& secret : {listener.connect_info().greeting, std::string(),
                                    std::string(9999, 'x'), listener.connect_info().secret}) {
    Hello hello;
    hello.rank = static_cast<int>(clients.size());
    clients.emplace_back(start_connecting(kLoopback, listener.connect_info().port));
    clients.back().send(MessageKind::kSecret, secret);
    clients.back().send(MessageKind::kHello, hello.encode());
  }
  CHECK(ranks_admitted_by(listener) == std::vector{3});
}

TEST_CASE("the listener keeps few idle connections, and they do not keep a supervisor out") {
  Listener listener({}, true, 1, Listener::room_for(1));
  std::list<Connection> clients;
  for (int count = 0; count < 100; ++count) {
    clients.emplace_back(start_connecting(kLoopback, listener.connect_info().port));
  }
  clients.back().send(MessageKind::kSecret, listener.connect_info().secret);
  clients.back().send(MessageKind::kHello, Hello().encode());
  CHECK(ranks_admitted_by(listener) == std::vector{0});
  const auto is_kept = [](Connection& client) {
    client.read();  // the greeting
    client.read();
    return !client.has_ended();
  };
  CHECK(std::ranges::count_if(clients, is_kept) == 32);
}

TEST_CASE("the listener drops a client that sends bad messages with no secret, and carries on") {
  Listener listener({}, true, 8, Listener::room_for(8));
  std::vector<Connection> clients;
  const auto new_client = [&]() -> Connection& {
    return clients.emplace_back(start_connecting(kLoopback, listener.connect_info().port));
  };
  write_all(new_client().socket().get(), every_byte());
  write_all(new_client().socket().get(), "P\xFF\xFF\xFF\xFF");  // a body of 4 GiB is to follow
  new_client().send(MessageKind::kHello, repeated("\x91", 10'000));
  new_client().send(MessageKind::kSecret, "wrong");
  clients.back().send(MessageKind::kHello, repeated("\x91", 10'000));

  new_client().send(MessageKind::kSecret, listener.connect_info().secret);
  clients.back().send(MessageKind::kHello, Hello().encode());
  CHECK(ranks_admitted_by(listener) == std::vector{0});
  clients.pop_back();
  for (Connection& client : clients) CHECK(is_closed_by_peer(client));
}

TEST_CASE("the listener leaves the clients that it has no room for waiting, and drops none") {
  Listener listener({}, true, 10, 2);
  std::vector<Connection> clients;
  for (int rank = 0; rank < 10; ++rank) {
    clients.emplace_back(start_connecting(kLoopback, listener.connect_info().port));
    clients.back().send(MessageKind::kKnock, {});
  }
  const Listener::Admit admit = [](const Connection& /*connection*/, const Hello& /*hello*/) {};
  for (bool is_busy = true; is_busy;) {
    Poll poll;
    listener.watch(poll, admit);
    is_busy = poll.wait_until(now() + std::chrono::milliseconds(50));
  }
  int greeted = 0;
  for (int rank = 0; rank < 10; ++rank) {
    clients[rank].read();
    greeted += clients[rank].next() ? 1 : 0;
    clients[rank].send(MessageKind::kSecret, listener.connect_info().secret);
    clients[rank].send(MessageKind::kHello, Hello{"", rank, 10, "", 0, {}}.encode());
  }
  CHECK(greeted == 2);
  CHECK(ranks_admitted_by(listener) == std::vector{0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
}

TEST_CASE("a client knocks before it is greeted, and keeps the secret from another listener") {
  const Descriptor impostor = listen_on(true, 0);
  const ConnectInfo connect_info{"greeting", "secret", port_of(impostor), {kLoopback}};
  std::future<Connection> client =
      std::async(std::launch::async, connect_to_launcher, connect_info);
  const auto wait_for = [](const Descriptor& socket) {
    pollfd readable{socket.get(), POLLIN, 0};
    REQUIRE(poll(&readable, 1, 10'000) == 1);
  };
  wait_for(impostor);
  Connection accepted(accept_from(impostor));
  wait_for(accepted.socket());
  accepted.send(MessageKind::kGreeting, "another greeting");
  CHECK_THROWS_AS(client.get(), LaunchError);
  CHECK(is_closed_by_peer(accepted));
  CHECK(accepted.next().value_or(Message{MessageKind::kExit, {}}).kind == MessageKind::kKnock);
  CHECK(!accepted.next());
}

TEST_CASE("a budget stays within the descriptors, and gives a small job no relay") {
  for (const std::size_t available : {40, 1000, 4000, 100'000}) {
    for (const std::size_t ranks : {1, 20, 200, 512, 513, 27'600, 1'000'000}) {
      const std::optional<DescriptorBudget> budget = DescriptorBudget::divide(available, ranks);
      CHECK(budget.has_value() ==
            (ranks <= 200 || (available >= 1000 && ranks <= 27'600) || available == 100'000));
      if (!budget) continue;
      const std::size_t relays =
          ranks == budget->connections ? 0 : (ranks - 1) / budget->connections + 1;
      CHECK((relays == 0) == (ranks <= 512 && ranks <= available / 2));
      CHECK(budget->clients > 0);
      CHECK(budget->connections + relays + budget->clients + budget->output_files == available);
    }
  }
}

TEST_CASE("the rendezvous refuses a rank that is not in the plan") {
  Rendezvous rendezvous(2, 2);
  for (const int rank : {-1, 2}) {
    CHECK(rendezvous.admit({}, {ROUNDEL_VERSION, rank, 2, "a", 0, {}}).starts_with("a rank "));
  }
  CHECK(rendezvous.admit({}, {ROUNDEL_VERSION, 1, 2, "a", 0, {}}).empty());
}

}  // namespace roundel::launcher
