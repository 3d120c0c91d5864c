// A simulation of NCCL, with the bugs of whichever release it is told to imitate.
#pragma once

#include "tests/support/simulated_gpu/nccl_kernel.hpp"

namespace roundel::test {

/// NCCL as one simulated process sees it. On a non-blocking communicator most calls return "in
/// progress", and take effect only after they have been polled a few times. Any thread may call
/// anything.
class SimulatedNccl {
 public:
  explicit SimulatedNccl(SimulatedGpu& gpu) : gpu_(&gpu) {}

  static gpu::nccl::Table table(int version);

  /// Simulates a network failure: no collective ends any more, and launching one gives its
  /// communicator an error.
  void cut_off() { is_cut_off_ = true; }
  void abort_all();

  [[nodiscard]] std::size_t open_communicators() const;
  [[nodiscard]] std::vector<NcclCall> calls() const;
  /// NCCL_ALGO, as the last communicator found it.
  [[nodiscard]] std::string algorithm() const;

 private:
  using Result = gpu::nccl::Result;

  /// What an ncclComm_t points to.
  struct CommState {
    SimulatedNccl* owner = nullptr;
    std::string id;
    int ordinal = 0;
    std::size_t group_rank = 0;
    std::vector<int> processes;
    bool blocks = true;
    bool is_open = true;
    bool is_finalized = false;
    std::string last_error;
    /// The peers of its sends and receives so far, and as negative numbers the algorithms of its
    /// collectives. NCCL connects each at its first use.
    std::set<int> connected;
    std::span<std::byte> registered;
    /// Each graph that has captured a launch holds a copy.
    std::shared_ptr<void> in_graphs = std::make_shared<char>();
    std::thread::id caller;  // of the call that is in progress
    /// Says whether the call that is in progress has now ended.
    std::function<bool()> pending;
    std::atomic<Result> error{Result::kSuccess};
    std::atomic<bool> is_aborted{false};
  };
  /// A thread's calls between group_start() and group_end().
  struct GroupedCalls {
    int depth = 0;
    CommState* communicator = nullptr;
    gpu::StreamHandle stream = nullptr;
    std::vector<NcclCall> calls;
  };

  static GroupedCalls& group();
  static CommState& state_of(gpu::nccl::Comm comm);
  static Result add(gpu::nccl::Comm comm, gpu::StreamHandle stream, NcclCall call);
  static Result end_group();

  Result open(gpu::nccl::Comm* comm, int group_size, const gpu::nccl::UniqueId& id, int group_rank,
              const gpu::nccl::Config& config);
  /// Polls a barrier among the communicator's ranks, at which they also exchange their GPUs' ids.
  bool have_all_arrived(CommState& communicator, const std::string& call_name);
  /// The same between this rank and each of `peers`.
  bool have_peers_arrived(const CommState& communicator, const std::vector<int>& peers);
  Result allocate(void** data, std::size_t size);
  Result free(void* data);
  Result register_buffer(CommState& communicator, std::span<std::byte> buffer);
  /// Puts a launch's kernel on a stream, and gives its messages their place in the order of all.
  void enqueue(CommState& communicator, Queue& queue, std::vector<NcclCall> calls);
  Result launch(CommState& communicator, gpu::StreamHandle stream, std::vector<NcclCall> calls);
  Result finalize(CommState& communicator);
  Result close(CommState& communicator, bool aborts);
  Result poll(CommState& communicator);
  /// Starts a call, which is in progress until `condition` returns true.
  Result begin(CommState& communicator, std::function<bool()> condition);
  /// These two imitate the bugs that old releases have when a call runs on NCCL's background
  /// thread.
  void note_background_call(CommState& communicator);
  bool has_stale_group(const CommState& next);
  bool is_usable(const CommState& communicator);
  std::filesystem::path next_message_file(int from, int to, bool outgoing);

  SimulatedGpu* gpu_;
  std::atomic<bool> is_cut_off_{false};
  std::atomic<bool> is_ending_{false};

  mutable std::recursive_mutex mutex_;
  std::deque<CommState> communicators_;
  std::map<std::tuple<int, int, bool>, int> message_counts_;
  std::vector<NcclCall> calls_;
  std::string algorithm_;
  bool is_launching_ = false;
  /// For each thread, the communicator that its last background launch has left in its group.
  std::map<std::thread::id, const CommState*> left_in_group_;
};

}  // namespace roundel::test
