// Out-of-band messages over a stand-in for MPI, which counts the tests of its requests.
#include <doctest/doctest.h>

#include <deque>
#include <set>

#include "ops/mpi/oob_endpoint.hpp"

namespace roundel::mpi {
namespace {

/// An MPI in which no send ends, and a receive ends unless its size is among `unfinished_sizes`.
class CountingApi final : public Api {
 public:
  [[nodiscard]] Request send(Comm /*comm*/, int /*peer*/, int /*tag*/,
                             std::span<const std::byte> /*data*/) const override {
    return Request{};
  }
  [[nodiscard]] Request receive(Comm /*comm*/, int /*peer*/, int /*tag*/,
                                std::span<std::byte> data) const override {
    arrivals.pop_front();
    return static_cast<Request>(data.size());
  }
  [[nodiscard]] std::optional<Envelope> probe(Comm /*comm*/, std::optional<int> /*peer*/,
                                              int /*tag*/) const override {
    return arrivals.empty() ? std::nullopt : std::optional(arrivals.front());
  }
  bool test(std::optional<Request>& request, std::optional<int> /*peer*/) const override {
    ++tests;
    return request != Request{} && !unfinished_sizes.contains(static_cast<std::size_t>(*request));
  }

  mutable std::deque<Envelope> arrivals;
  mutable std::size_t tests = 0;
  std::set<std::size_t> unfinished_sizes;

  // An endpoint needs none of the rest.
  [[nodiscard]] std::string description() const override { return {}; }
  [[nodiscard]] bool is_initialised() const override { return true; }
  [[nodiscard]] bool is_finalised() const override { return false; }
  void initialise(int /*thread_level*/) const override {}
  [[nodiscard]] int thread_level() const override { return 0; }
  void finalise() const override {}
  void before_finalising(void (* /*callback*/)()) const override {}
  [[nodiscard]] Comm world() const override { return {}; }
  [[nodiscard]] Comm from_fortran(int /*handle*/) const override { return {}; }
  [[nodiscard]] Comm duplicate(Comm comm) const override { return comm; }
  [[nodiscard]] Comm subset(Comm comm, std::span<const int> /*ranks*/) const override {
    return comm;
  }
  [[nodiscard]] Comm split_by_host(Comm comm) const override { return comm; }
  void free(Comm /*comm*/) const override {}
  void return_errors(Comm /*comm*/) const override {}
  [[nodiscard]] int rank(Comm /*comm*/) const override { return 0; }
  [[nodiscard]] int size(Comm /*comm*/) const override { return 0; }
  [[nodiscard]] int minimum(Comm /*comm*/, int own) const override { return own; }
  [[nodiscard]] Request begin_minimum(Comm /*comm*/, const int* /*own*/,
                                      int* /*least*/) const override {
    return {};
  }
  [[nodiscard]] std::vector<int> allgather(Comm /*comm*/, int /*own*/) const override { return {}; }
  void cancel(Request /*request*/) const noexcept override {}
};

std::vector<std::size_t> sizes_read_from(OobEndpoint& endpoint) {
  std::vector<std::size_t> sizes;
  while (const auto message = endpoint.receive_oob()) sizes.push_back(message->text.size());
  return sizes;
}

}  // namespace

TEST_CASE("a short out-of-band message waits for a long one of its own peer, and of no other") {
  CountingApi api;
  OobEndpoint endpoint(api, {}, OobQueue::kWatchdog);
  api.arrivals = {{1, 100}, {1, 1}, {2, 2}, {2, 3}};
  api.unfinished_sizes = {100};
  CHECK(sizes_read_from(endpoint) == std::vector<std::size_t>{2, 3});
  api.unfinished_sizes.clear();
  CHECK(sizes_read_from(endpoint) == std::vector<std::size_t>{100, 1});
}

TEST_CASE("reading a message from each rank tests each request only once or twice") {
  constexpr int kPeers = 2760;
  CountingApi api;
  OobEndpoint endpoint(api, {}, OobQueue::kWatchdog);
  api.unfinished_sizes = {100};
  for (int peer = 0; peer < kPeers; ++peer) {
    endpoint.send_oob(peer, "?");
    api.arrivals.push_back({peer, peer % 2 == 0 ? 100U : 1U});
  }
  CHECK(sizes_read_from(endpoint).size() == kPeers / 2);
  CHECK(api.tests <= 3 * kPeers);
}

}  // namespace roundel::mpi
