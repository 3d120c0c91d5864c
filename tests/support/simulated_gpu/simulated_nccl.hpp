// NCCL's calls for one simulated process. On a non-blocking communicator most return "in progress",
// and take effect only after they have been polled a few times. It has the faults of the release
// that it is told to be.
#pragma once

#include "tests/support/simulated_gpu/nccl_kernel.hpp"

namespace roundel::test {

/// Any thread may call anything.
class SimulatedNccl {
 public:
  explicit SimulatedNccl(SimulatedGpu& gpu) : gpu_(&gpu) {}

  static gpu::nccl::Table table();

  /// From now on no collective ends, and once one has been launched its communicator has an error.
  void cut_off() { is_cut_off_ = true; }
  void abort_all();

  [[nodiscard]] std::size_t open_communicators() const;
  [[nodiscard]] std::vector<NcclCall> calls() const;
  /// NCCL_ALGO, as the last communicator found it.
  [[nodiscard]] std::string algorithm() const;

 private:
  using Result = gpu::nccl::Result;

  struct Communicator {
    SimulatedNccl* owner = nullptr;
    std::string id;
    int ordinal = 0;
    std::size_t group_rank = 0;
    std::vector<int> processes;
    bool blocks = true;
    bool is_open = true;
    bool is_finalized = false;
    std::string last_error;
    /// The peers of its sends and receives so far. NCCL connects each at its first use.
    std::set<int> connected;
    std::thread::id caller;  // of the call that is in progress
    /// Says whether the call that is in progress has now ended.
    std::function<bool()> pending;
    std::atomic<Result> error{Result::kSuccess};
    std::atomic<bool> is_aborted{false};
  };
  /// A thread's calls between group_start() and group_end().
  struct Group {
    int depth = 0;
    Communicator* communicator = nullptr;
    gpu::StreamHandle stream = nullptr;
    std::vector<NcclCall> calls;
  };

  static Group& group();
  static Communicator& behind(gpu::nccl::Comm comm);
  static Result add(gpu::nccl::Comm comm, gpu::StreamHandle stream, NcclCall call);
  static Result end_group();

  Result open(gpu::nccl::Comm* comm, int group_size, const gpu::nccl::UniqueId& id, int group_rank,
              const gpu::nccl::Config& config);
  bool has_met_the_others(Communicator& communicator, const std::string& step);
  Result launch(Communicator& communicator, gpu::StreamHandle stream, std::vector<NcclCall> calls);
  Result finalize(Communicator& communicator);
  Result close(Communicator& communicator, bool aborts);
  Result poll(Communicator& communicator);
  /// `condition` says when the call has ended.
  Result begin(Communicator& communicator, std::function<bool()> condition);
  /// These two apply the faults that old releases have when a call goes to a thread of NCCL's own.
  void note_background_call(Communicator& communicator);
  bool has_stale_group(const Communicator& next);
  bool is_usable(const Communicator& communicator);
  std::filesystem::path next_letter(int from, int to, bool outgoing);

  SimulatedGpu* gpu_;
  std::atomic<bool> is_cut_off_{false};

  mutable std::recursive_mutex mutex_;
  std::deque<Communicator> communicators_;
  std::map<std::tuple<int, int, bool>, int> letters_;
  std::vector<NcclCall> calls_;
  std::string algorithm_;
  bool is_launching_ = false;
  /// For each thread, the communicator that its last background launch has left in its group.
  std::map<std::thread::id, const Communicator*> left_in_group_;
};

}  // namespace roundel::test
