// Times allreduces on a cluster that SimGrid simulates, with one rank on each host.
//
//   simulated_cluster PLATFORM.xml WAY BYTES... [--cfg=...]
//
// WAY is "mpi" for SimGrid's model of MPI_Allreduce, "data" for Roundel's back end alone, or
// "voted" for that after a round of negotiation. It prints a line of bytes and seconds for each
// size.
#include <fmt/format.h>
#include <smpi/mpi.h>

#include <cstdlib>
#include <numeric>
#include <simgrid/s4u.hpp>

#include "ops/net/net_backend.hpp"
#include "ops/net/net_channel.hpp"
#include "ops/net/polled_transfer.hpp"
#include "runtime/negotiation/ballot.hpp"

namespace roundel {
namespace {

namespace s4u = simgrid::s4u;

/// While all ranks' tensors together are no larger, they are real, and their sums are checked.
constexpr std::size_t kMostChecked = std::size_t{128} << 20;
constexpr std::size_t kLeastFolded = std::size_t{64} << 10;
constexpr std::size_t kLargestTensor = std::size_t{64} << 20;

/// Beyond that, every large allocation is this one, whose pages SimGrid folds onto each other.
std::byte* folded = nullptr;
bool folds = false;

void* allocate(std::size_t size) {
  if (folds && size >= kLeastFolded && size <= 2 * kLargestTensor) return folded;
  return std::aligned_alloc(kCacheLine, (size / kCacheLine + 1) * kCacheLine);
}

void release(void* memory) {
  if (memory != folded) std::free(memory);  // NOLINT(*-no-malloc): this is the allocator
}

/// Roundel's messages over SimGrid's MPI. Where the engine would poll it waits, which is the same
/// in simulated time, since a rank awaits one thing at a time.
class SimulatedTransport final : public Transport {
 public:
  [[nodiscard]] int rank() const override {
    return static_cast<int>(s4u::this_actor::get_pid()) - 1;
  }
  [[nodiscard]] const std::vector<int>& hosts() const override { unused(); }
  [[nodiscard]] std::string_view name() const override { return "SimGrid"; }

  std::unique_ptr<Transfer> send(int to, int tag, std::span<const std::byte> data) override {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(data.data(), static_cast<int>(data.size()), MPI_BYTE, to, tag, MPI_COMM_WORLD,
              &request);
    return awaiting(request);
  }
  std::unique_ptr<Transfer> receive(int from, int tag, std::span<std::byte> data) override {
    MPI_Request request = MPI_REQUEST_NULL;
    if (std::exchange(has_probed_, false)) {
      std::copy_n(probed_.begin(), data.size(), data.begin());
    } else {
      MPI_Irecv(data.data(), static_cast<int>(data.size()), MPI_BYTE, from, tag, MPI_COMM_WORLD,
                &request);
    }
    return awaiting(request);
  }
  // SimGrid's own probe would poll, and its message would not move until it was received.
  std::optional<std::size_t> probe(int from, int tag) override {
    MPI_Status status;
    MPI_Recv(probed_.data(), static_cast<int>(probed_.size()), MPI_BYTE, from, tag, MPI_COMM_WORLD,
             &status);
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    has_probed_ = true;
    return size;
  }

  void send_oob(OobQueue /*queue*/, int /*to*/, std::string /*text*/) override { unused(); }
  std::optional<OobMessage> receive_oob(OobQueue /*queue*/) override { unused(); }
  void abandon() override { unused(); }

 private:
  static std::unique_ptr<Transfer> awaiting(MPI_Request request) {
    return std::make_unique<net::PolledTransfer>(
        [request]() mutable { return MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS; });
  }
  [[noreturn]] static void unused() { throw std::logic_error("a collective does not call this"); }

  std::vector<std::byte> probed_ = std::vector<std::byte>(kLeastFolded);
  bool has_probed_ = false;
};

/// One rank's part in the allreduces.
class Rank {
 public:
  explicit Rank(std::size_t hosts) : ranks_(hosts) {
    std::iota(ranks_.begin(), ranks_.end(), 0);
    ballot_.piggyback = {transport_.rank(), tiered::Hosts(ranks_).place_of(me_)};
  }

  void allreduce(std::string_view way, std::span<float> values) {
    if (way == "mpi") {
      const Buffer sums(values.size_bytes());
      MPI_Allreduce(values.data(), sums.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
      if (!folds) std::memcpy(values.data(), sums.data(), values.size_bytes());
      return;
    }
    if (way == "voted" && vote(values)) return;
    const ByteList data(values.data(), values.size_bytes());
    net::NetBackend backend({transport_, ranks_, 1}, kDefaultChunk);
    finish(backend.allreduce({}, data, data));
  }

 private:
  static constexpr std::size_t kDefaultChunk = std::size_t{4} << 20;

  /// The round of a known operation. Returns whether the data rode with it.
  bool vote(std::span<float> values) {
    Request request;
    request.kind = Kind::kAllreduce;
    request.op = ReduceOp::kSum;
    request.operands.emplace_back().input = {
        values.data(), DType::kFloat32, {std::ssize(values)}, {1}};
    ballot_.named = {2};
    ballot_.piggyback.load({1, 0}, request);
    net::NetChannel channel({transport_, ranks_, 0});
    finish(channel.exchange(ballot_));
    if (ballot_.piggyback.is_loaded()) ballot_.piggyback.deliver();
    return ballot_.piggyback.is_loaded();
  }

  static void finish(Task task) {
    while (!task.done()) task.poll();
  }

  SimulatedTransport transport_;
  std::size_t me_ = static_cast<std::size_t>(transport_.rank());
  std::vector<int> ranks_;
  Ballot ballot_;
};

/// Each size begins on a whole multiple of this, at once on all ranks.
constexpr double kSecondsApart = 1000;

void run_rank(std::size_t me, std::size_t hosts, std::string_view way,
              std::map<std::size_t, double>& seconds) {
  MPI_Init(nullptr, nullptr);
  Rank rank(hosts);
  float first = 0;
  rank.allreduce(way, {&first, 1});  // MPI's first call also sets things up
  double start = 0;
  for (auto& [bytes, longest] : seconds) {
    s4u::this_actor::sleep_until(start += kSecondsApart);
    folds = bytes * hosts > kMostChecked;
    const Buffer buffer(bytes);
    const std::span values(reinterpret_cast<float*>(buffer.data()), bytes / sizeof(float));
    for (std::size_t i = 0; i < values.size() && !folds; ++i) {
      values[i] = static_cast<float>(i % 61 + me);
    }
    rank.allreduce(way, values);
    longest = std::max(longest, s4u::Engine::get_clock() - start);
    for (std::size_t i = 0; i < values.size() && !folds; ++i) {
      const std::size_t sum = i % 61 * hosts + hosts * (hosts - 1) / 2;
      xbt_assert(values[i] == static_cast<float>(sum), "the sum of %zu bytes is wrong", bytes);
    }
  }
  MPI_Finalize();
}

void simulate(int argc, char** argv) {
  smpi_init_options();
  const s4u::Engine engine(&argc, argv);
  const std::vector<std::string> words(argv + 1, argv + argc);
  engine.load_platform(words.at(0));
  std::map<std::size_t, double> seconds;
  for (const std::string& bytes : std::span(words).subspan(2)) seconds[std::stoul(bytes)] = 0;
  const std::vector<s4u::Host*> hosts = engine.get_all_hosts();
  SMPI_init();
  SMPI_app_instance_register("job", nullptr, static_cast<int>(hosts.size()));
  for (std::size_t me = 0; me < hosts.size(); ++me) {
    const s4u::ActorPtr actor =
        s4u::Actor::init("rank", engine.host_by_name(fmt::format("host{}", me)));
    actor->set_property("instance_id", "job");
    actor->set_property("rank", std::to_string(me));
    actor->start([&, me] { run_rank(me, hosts.size(), words.at(1), seconds); });
  }
  folded = static_cast<std::byte*>(SMPI_SHARED_MALLOC(2 * kLargestTensor));
  engine.run();
  folds = false;
  SMPI_finalize();
  for (const auto& [bytes, longest] : seconds) fmt::print("{} {}\n", bytes, longest);
}

}  // namespace
}  // namespace roundel

// SimGrid's algorithms take their temporary buffers from the first, and Roundel from the second.
void* operator new[](std::size_t size) { return roundel::allocate(size); }
void* operator new(std::size_t size, std::align_val_t /*cache line*/) {
  return roundel::allocate(size);
}
void operator delete[](void* memory) noexcept { roundel::release(memory); }
void operator delete[](void* memory, std::size_t /*size*/) noexcept { roundel::release(memory); }
void operator delete(void* memory, std::align_val_t /*cache line*/) noexcept {
  roundel::release(memory);
}

// NOLINTNEXTLINE(bugprone-exception-escape): an error ends the program, and the benchmark shows it
int main(int argc, char** argv) { roundel::simulate(argc, argv); }
