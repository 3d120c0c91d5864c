#include "tests/support/thread_world.hpp"

#include <doctest/doctest.h>

#include <deque>
#include <random>

#include "ops/net/polled_transfer.hpp"

namespace roundel::test {
namespace {

/// A copy of the bytes of a send.
struct SentMessage {
  std::vector<std::byte> bytes;
  bool received = false;
};

/// The message queues that all ranks share. The mutex guards them and the messages in them.
struct Network {
  std::vector<int> hosts;
  std::mutex mutex;
  std::map<std::tuple<int, int, int>, std::deque<std::shared_ptr<SentMessage>>> queues;
  std::map<std::pair<int, OobQueue>, std::deque<OobMessage>> oob_queues;  // by receiver
};

using net::PolledTransfer;

/// A Transport between threads, through a Network.
class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Network> network, int rank)
      : network_(std::move(network)), rank_(rank), random_(static_cast<unsigned>(rank) + 1) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] std::string_view name() const override { return "MPI"; }
  [[nodiscard]] const std::vector<int>& hosts() const override { return network_->hosts; }

  std::unique_ptr<Transfer> send(int to, int tag, std::span<const std::byte> data) override {
    ++messages_sent;
    bytes_sent += data.size();
    const auto message = std::make_shared<SentMessage>();
    message->bytes.assign(data.begin(), data.end());
    const std::lock_guard lock(network_->mutex);
    network_->queues[{rank_, to, tag}].push_back(message);
    progress();
    return std::make_unique<PolledTransfer>([this, message, data] {
      const std::lock_guard polling(network_->mutex);
      progress();
      if (!message->received) return false;
      if (!std::equal(data.begin(), data.end(), message->bytes.begin())) {
        throw CollectiveError("a buffer changed while it was being sent");
      }
      return true;
    });
  }

  std::unique_ptr<Transfer> receive(int from, int tag, std::span<std::byte> data) override {
    const auto posted = std::make_shared<Posted>(Posted{from, tag, data});
    posted_.push_back(posted);
    return std::make_unique<PolledTransfer>([this, posted] {
      const std::lock_guard polling(network_->mutex);
      progress();
      return posted->done;
    });
  }

  std::optional<std::size_t> probe(int from, int tag) override {
    const std::lock_guard lock(network_->mutex);
    progress();
    const auto& queue = network_->queues[{from, rank_, tag}];
    if (queue.empty() || delays()) return std::nullopt;
    return queue.front()->bytes.size();
  }

  void send_oob(OobQueue queue, int to, std::string text) override {
    const std::lock_guard lock(network_->mutex);
    network_->oob_queues[{to, queue}].push_back({rank_, std::move(text)});
  }

  std::optional<OobMessage> receive_oob(OobQueue queue) override {
    const std::lock_guard lock(network_->mutex);
    std::deque<OobMessage>& messages = network_->oob_queues[{rank_, queue}];
    if (messages.empty() || delays()) return std::nullopt;
    OobMessage message = std::move(messages.front());
    messages.pop_front();
    return message;
  }

  void abandon() override { posted_.clear(); }

  std::atomic<std::size_t> messages_sent{0};
  std::atomic<std::size_t> bytes_sent{0};

 private:
  /// A posted receive.
  struct Posted {
    int from;
    int tag;
    std::span<std::byte> data;
    bool done = false;
  };

  bool delays() { return random_() % 8 == 0; }

  // As in MPI, any call advances every posted receive.
  void progress() {
    if (delays()) return;
    std::erase_if(posted_, [this](const std::shared_ptr<Posted>& posted) {
      auto& queue = network_->queues[{posted->from, rank_, posted->tag}];
      if (queue.empty()) return false;
      SentMessage& message = *queue.front();
      if (message.bytes.size() != posted->data.size()) {
        throw CollectiveError("a receive and its message differ in size");
      }
      std::copy(message.bytes.begin(), message.bytes.end(), posted->data.begin());
      message.received = posted->done = true;
      queue.pop_front();
      return true;
    });
  }

  std::shared_ptr<Network> network_;
  int rank_;
  std::minstd_rand random_;
  std::vector<std::shared_ptr<Posted>> posted_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> thread_transports(const std::vector<int>& hosts) {
  const auto network = std::make_shared<Network>();
  network->hosts = hosts;
  std::vector<std::unique_ptr<Transport>> transports;
  transports.reserve(hosts.size());
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    transports.push_back(std::make_unique<ThreadTransport>(network, rank));
  }
  return transports;
}

std::size_t messages_sent_by(const Transport& transport) {
  return static_cast<const ThreadTransport&>(transport).messages_sent;
}

std::size_t bytes_sent_by(const Transport& transport) {
  return static_cast<const ThreadTransport&>(transport).bytes_sent;
}

void run_threads(std::size_t count, const std::function<void(std::size_t)>& body) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (std::size_t index = 0; index < count; ++index) {
    threads.emplace_back([&body, index] {
      try {
        body(index);
      } catch (const std::exception& error) {
        FAIL_CHECK("thread ", index, " threw: ", std::string(error.what()));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

void run_ranks(const std::vector<int>& hosts, const Environment& environment,
               const std::function<void(Runtime&)>& body) {
  auto transports = thread_transports(hosts);
  run_threads(hosts.size(), [&](std::size_t rank) {
    const auto runtime = std::make_shared<Runtime>(std::move(transports[rank]), environment);
    body(*runtime);
    runtime->shutdown();
  });
}

Request sum_of(std::vector<float>& values, std::string name, int process_set) {
  Request request;
  request.kind = Kind::kAllreduce;
  request.name = std::move(name);
  request.process_set = process_set;
  request.operands.push_back({{values.data(), DType::kFloat32, {std::ssize(values)}, {1}}, {}, {}});
  return request;
}

}  // namespace roundel::test
