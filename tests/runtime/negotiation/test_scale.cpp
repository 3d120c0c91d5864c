// The cost of negotiation at scale, in a simulation. The real negotiators and control channels of a
// whole cluster take turns on one thread, with queues in place of MPI. It counts bytes and merges,
// and says nothing of time on a network.
#include <doctest/doctest.h>
#include <fmt/format.h>
#include <sys/resource.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <numeric>

#include "ops/net/net_channel.hpp"
#include "ops/tiered/tiered_channel.hpp"
#include "runtime/negotiation/negotiator.hpp"

namespace roundel::test {
namespace {

constexpr std::size_t kRanksOnHost = 6;
constexpr std::size_t kChunkBytes = 1024;

/// What negotiation has cost one rank.
struct Cost {
  std::size_t bytes = 0;  // of the ballots that a rank has written and read
  std::size_t merges = 0;
  std::size_t messages = 0;  // to other hosts, not counting the empty wake-up messages
};

using Queues = std::map<std::pair<int, int>, std::deque<std::string>>;  // by sender and receiver

/// A transport of in-memory queues. It is enough for a NetChannel, which probes before it
/// receives.
class QueueTransport final : public Transport {
 public:
  QueueTransport(Queues& queues, int host, Cost& cost)
      : queues_(&queues), host_(host), cost_(&cost) {}

  [[nodiscard]] int rank() const override { return host_; }
  [[nodiscard]] std::string_view name() const override { return "MPI"; }
  [[nodiscard]] const std::vector<int>& hosts() const override { unused(); }

  std::unique_ptr<Transfer> send(int to, int /*tag*/, std::span<const std::byte> data) override {
    if (!data.empty()) ++cost_->messages;
    (*queues_)[{host_, to}].emplace_back(reinterpret_cast<const char*>(data.data()), data.size());
    return std::make_unique<Finished>();
  }
  std::unique_ptr<Transfer> receive(int from, int /*tag*/, std::span<std::byte> data) override {
    std::deque<std::string>& queue = queues_->at({from, host_});
    queue.front().copy(reinterpret_cast<char*>(data.data()), data.size());
    queue.pop_front();
    return std::make_unique<Finished>();
  }
  std::optional<std::size_t> probe(int from, int /*tag*/) override {
    const std::deque<std::string>& queue = (*queues_)[{from, host_}];
    return queue.empty() ? std::nullopt : std::optional(queue.front().size());
  }

  void send_oob(OobQueue /*queue*/, int /*to*/, std::string /*text*/) override { unused(); }
  std::optional<OobMessage> receive_oob(OobQueue /*queue*/) override { unused(); }
  void abandon() override { unused(); }

 private:
  struct Finished final : Transfer {
    bool finished() override { return true; }
  };
  [[noreturn]] static void unused() { throw std::logic_error("negotiation does not call this"); }

  Queues* queues_;
  int host_;
  Cost* cost_;
};

/// A ballot that adds its encodings and merges to a Cost.
class CountedBallot final : public Mergeable {
 public:
  explicit CountedBallot(Cost& cost) : cost_(&cost) {}

  void encode(std::string& bytes) const override {
    const std::size_t before = bytes.size();
    ballot.encode(bytes);
    cost_->bytes += bytes.size() - before;
  }
  void merge(std::string_view encoded) override {
    ballot.merge(encoded);
    cost_->bytes += encoded.size();
    ++cost_->merges;
  }

  Ballot ballot;

 private:
  Cost* cost_;
};

/// One rank's negotiator and control channel.
struct SimulatedRank {
  SimulatedRank(std::size_t rank, std::size_t size)
      : negotiator(static_cast<int>(rank), size, 4096) {}

  /// Negotiates one step of ResNet-50 under DistributedOptimizer, with its loss logged. Each
  /// operation waits for the one before.
  Task take_step() {
    cost = {};
    for (int bucket = 0; bucket < 6; ++bucket) co_await agree_on(fmt::format("bucket {}", bucket));
    co_await agree_on("status");  // at the end of backward()
    co_await agree_on("status");  // in step()
    co_await agree_on("");
  }

  Task agree_on(std::string key) {
    const auto proposal =
        std::make_shared<Proposal>(Proposal{Kind::kAllreduce, std::move(key), {'\0', 's'}});
    negotiator.add(proposal);
    std::vector<Verdict> verdicts;
    while (negotiator.has_news()) {
      CountedBallot counted(cost);
      negotiator.cast(counted.ballot);
      co_await channel->exchange(counted);
      negotiator.tally(counted.ballot, verdicts);
    }
    if (verdicts.size() == 1 && verdicts[0].proposal == proposal) ++agreed;
  }

  Negotiator negotiator;
  Cost cost;
  std::size_t agreed = 0;
  std::unique_ptr<Transport> transport;
  std::unique_ptr<ControlChannel> channel;
};

/// A simulated cluster of hosts with kRanksOnHost ranks each.
class Cluster {
 public:
  explicit Cluster(std::size_t hosts) {
    std::vector<int> leaders(hosts);
    std::iota(leaders.begin(), leaders.end(), 0);
    for (const int host : leaders) {
      const auto segment =
          std::make_shared<shm::Segment>(shm::Lockstep::bytes_for(kRanksOnHost, kChunkBytes));
      for (std::size_t local = 0; local < kRanksOnHost; ++local) {
        SimulatedRank& rank = ranks_.emplace_back(ranks_.size(), hosts * kRanksOnHost);
        std::unique_ptr<ControlChannel> tree;
        if (local == 0) {
          rank.transport = std::make_unique<QueueTransport>(queues_, host, rank.cost);
          tree = std::make_unique<net::NetChannel>(net::Peers(*rank.transport, leaders, 0));
        }
        rank.channel = std::make_unique<tiered::TieredChannel>(
            std::make_shared<shm::Lockstep>(segment, local, std::vector(kRanksOnHost, &bell_),
                                            kChunkBytes),
            std::move(tree));
      }
    }
  }

  /// Returns the maximum of each figure over all ranks.
  Cost take_step() {
    std::list<Task> tasks;
    for (SimulatedRank& rank : ranks_) tasks.push_back(rank.take_step());
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (Task& task : tasks) {
        while (task.poll()) has_moved = true;
      }
    }
    Cost most;
    std::size_t agreed = 0;
    for (SimulatedRank& rank : ranks_) {
      agreed += std::exchange(rank.agreed, 0);
      most = {std::max(most.bytes, rank.cost.bytes), std::max(most.merges, rank.cost.merges),
              std::max(most.messages, rank.cost.messages)};
    }
    REQUIRE(agreed == 9 * ranks_.size());
    return most;
  }

 private:
  Queues queues_;
  shm::Doorbell bell_;
  std::deque<SimulatedRank> ranks_;
};

/// Raises the limit on open files. Each segment holds a descriptor, and this process has every
/// host's.
void allow_open_files(std::size_t count) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max<rlim_t>(limit.rlim_cur, count);
  REQUIRE_MESSAGE(setrlimit(RLIMIT_NOFILE, &limit) == 0, "needs `ulimit -Hn` of ", count);
}

TEST_CASE("a step's negotiation costs a rank only the logarithm of the hosts") {
  allow_open_files(5000);
  fmt::print("Ranks | First step: bytes, merges | Later: bytes, merges, messages\n");
  for (const std::size_t hosts : {100U, 1000U, 4600U}) {
    Cluster cluster(hosts);
    const Cost first = cluster.take_step();
    const Cost most = cluster.take_step();
    fmt::print("{} | {}, {} | {}, {}, {}\n", hosts * kRanksOnHost, first.bytes, first.merges,
               most.bytes, most.merges, most.messages);
    // Each of nine rounds has a step on each level. In one, a rank sends at most twice.
    const auto levels = static_cast<std::size_t>(std::ceil(std::log2(hosts)));
    CHECK(most.merges == 9 * (kRanksOnHost - 1 + levels));
    CHECK(most.messages <= 9 * (2 * levels));
    CHECK(most.bytes <= 10 * most.merges);
    // In the first step the sets of ranks that announce an operation stay one run each.
    CHECK(first.bytes <= 100 * first.merges);
  }
}

}  // namespace
}  // namespace roundel::test
