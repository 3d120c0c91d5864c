// The conformance suite between processes, over MPI or Unix sockets. Run it on 5 ranks.
#include <doctest/doctest.h>

#include <numeric>

#include "runtime/startup/world.hpp"
#include "tests/ops/conformance/conformance.hpp"

namespace roundel::test {
namespace {

/// The job's transport, but reporting a made-up assignment of ranks to hosts.
class FakeHostsTransport final : public Transport {
 public:
  explicit FakeHostsTransport(std::vector<int> hosts) : hosts_(std::move(hosts)) {
    REQUIRE(real_->hosts() == std::vector(hosts_.size(), 0));
  }

  [[nodiscard]] int rank() const override { return real_->rank(); }
  [[nodiscard]] std::string_view name() const override { return real_->name(); }
  [[nodiscard]] const std::vector<int>& hosts() const override { return hosts_; }
  std::unique_ptr<Transfer> send(int to, int tag, std::span<const std::byte> data) override {
    return real_->send(to, tag, data);
  }
  std::unique_ptr<Transfer> receive(int from, int tag, std::span<std::byte> data) override {
    return real_->receive(from, tag, data);
  }
  std::optional<std::size_t> probe(int from, int tag) override { return real_->probe(from, tag); }
  void send_oob(OobQueue queue, int to, std::string text) override {
    real_->send_oob(queue, to, std::move(text));
  }
  std::optional<OobMessage> receive_oob(OobQueue queue) override {
    return real_->receive_oob(queue);
  }
  void abandon() override { real_->abandon(); }

 private:
  std::unique_ptr<Transport> real_ = World::get().connect();
  std::vector<int> hosts_;
};

void conform(const std::vector<int>& hosts) {
  for (const Environment& environment : {tiny_chunks(), Environment{}}) {
    const auto runtime =
        std::make_shared<Runtime>(std::make_unique<FakeHostsTransport>(hosts), environment);
    std::map<int, std::vector<int>> sets{{0, {0, 1, 2, 3, 4}}};
    for (const std::vector<int>& ranks : {std::vector{0, 1}, {1, 2}, {0, 2}}) {
      sets[runtime->add_process_set(ranks)] = ranks;
    }
    check_conformance(*runtime, sets, 11, 20, hosts);
    check_same_bits_everywhere(*runtime);
    runtime->shutdown();
  }
}

}  // namespace

TEST_CASE("conformance between processes: shared memory") { conform({0, 0, 0, 0, 0}); }
TEST_CASE("conformance between processes: messages") { conform({0, 1, 2, 3, 4}); }
TEST_CASE("conformance between processes: both") { conform({0, 0, 2, 2, 0}); }

// For any number of ranks, on the hosts where they really are. It runs only with --no-skip.
TEST_CASE("conformance between hosts" * doctest::skip()) {
  for (const Environment& environment : {tiny_chunks(), Environment{}}) {
    std::unique_ptr<Transport> transport = World::get().connect();
    const std::vector<int> hosts = transport->hosts();
    std::vector<int> ranks(hosts.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    const auto runtime = std::make_shared<Runtime>(std::move(transport), environment);
    std::map<int, std::vector<int>> sets{{0, ranks}};
    std::erase_if(ranks, [](int rank) { return rank % 3 == 1; });
    sets[runtime->add_process_set(ranks)] = ranks;
    check_conformance(*runtime, sets, 13, 20, hosts);
    check_same_bits_everywhere(*runtime);
    check_large_averages(*runtime);
    runtime->shutdown();
  }
}

}  // namespace roundel::test
