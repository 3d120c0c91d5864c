// A simulation of CUDA, for testing without a GPU. Streams run on threads, our kernels run on the
// host, and NCCL really moves and reduces data. A call that breaks a rule of CUDA or NCCL is
// recorded as a *violation*, even where the real library would silently hang or corrupt data.
#pragma once

#include <filesystem>
#include <set>

#include "ops/nccl/api.hpp"
#include "tests/support/simulated_gpu/counts.hpp"
#include "tests/support/simulated_gpu/graph.hpp"
#include "tests/support/simulated_gpu/memory.hpp"
#include "tests/support/simulated_gpu/queue.hpp"

namespace roundel::test {

class SimulatedNccl;

/// The hardware, library versions and injected faults of one simulated process.
struct Simulation {
  /// Which waits for an event to leave out, in order to show that tests notice.
  enum class Omit : std::uint8_t { kNothing, kWaitsOfOurStreams, kWaitsOfTheProgramsStreams };

  /// The folder for NCCL's messages, which the job's processes share, and this process's number.
  std::filesystem::path message_folder;
  int process = 0;
  std::uint64_t seed = 1;

  std::vector<std::string> visible_gpus{"a", "b", "c", "d", "e"};  // bus ids
  int architecture = 90;  // the kernels are built for 80 and 90
  int driver = 13000;     // and with CUDA 13.0
  std::size_t capacity = std::size_t{1} << 30;
  int nccl_version = 22809;           // 0 for none
  std::optional<bool> nccl_blocks{};  // NCCL_COMM_BLOCKING, which overrides the caller's choice
  std::string nccl_host{};            // NCCL_HOSTID: ranks of two hosts never share a GPU
  bool nccl_can_allocate = true;
  bool nccl_can_register = true;
  /// Makes it a violation if NCCL connects to its peers on any other thread than Roundel's launch
  /// thread.
  bool connects_on_launch_thread = false;
  /// Lets kernels touch memory that the simulation did not allocate, such as PyTorch's.
  bool allows_foreign_memory = false;
  /// Leaves out the work of kernels and of NCCL, so that a model of any size can be counted.
  bool only_counts = false;
  Omit omit = Omit::kNothing;
};

/// The GPUs of one simulated process, as a gpu::Api. Any thread may call anything, but a thread
/// belongs to one simulated process at a time.
class SimulatedGpu final : public gpu::Api {
 public:
  using Status = gpu::Status;
  using StreamHandle = gpu::StreamHandle;
  using EventHandle = gpu::EventHandle;

  explicit SimulatedGpu(Simulation simulation);
  SimulatedGpu(const SimulatedGpu&) = delete;
  SimulatedGpu& operator=(const SimulatedGpu&) = delete;
  ~SimulatedGpu() override;

  gpu::Versions versions() override { return {13000, setup.driver, "80,90"}; }
  std::string describe(Status status) override;
  Status count_devices(int& count) override;
  Status describe_device(int ordinal, gpu::DeviceInfo& info) override;
  std::optional<int> current_device() override;
  const gpu::nccl::Library& nccl() override { return library_; }
  Status set_device(int ordinal) override;
  Status prepare_device() override;
  Status create_stream(StreamHandle& stream) override;
  Status destroy_stream(StreamHandle stream) override;
  Status capture_of(StreamHandle stream, gpu::CaptureId& capture) override;
  Status give_to_graph(StreamHandle stream, std::shared_ptr<void> token) override;
  Status create_event(EventHandle& event, bool is_timed) override;
  Status destroy_event(EventHandle event) override;
  Status record(EventHandle event, StreamHandle stream) override;
  Status record_all(EventHandle event) override;
  Status wait(StreamHandle stream, EventHandle event) override;
  Status query(EventHandle event) override;
  Status elapsed(float& milliseconds, EventHandle from, EventHandle to) override;
  Status synchronize() override;
  Status allocate(void*& data, std::size_t size) override;
  Status free(void* data) override;
  Status allocate_pinned(void*& data, std::size_t size) override;
  Status free_pinned(void* data) override { return free(data); }
  Status allocate_async(void*& data, std::size_t size, StreamHandle stream) override;
  Status free_async(void* data, StreamHandle stream) override;
  Status clear(void* data, std::size_t size, StreamHandle stream) override;
  Status copy(void* to, const void* from, std::size_t size, StreamHandle stream) override;
  Status convert(const gpu::ConvertBatch& batch, StreamHandle stream) override;
  Status copy_strided(const gpu::StridedCopy& copy, StreamHandle stream) override;

  /// The process that this thread last set a device in, which is how NCCL finds it.
  static SimulatedGpu* of_this_thread();
  /// Returns the stream's queue. Records a violation and returns null unless the stream is alive,
  /// is on the current device, and has no NCCL launch in progress.
  Queue* queue_of(StreamHandle stream);
  /// Whether work on `queue` may touch these bytes now. If not, that is a violation.
  bool allows(const Queue& queue, const void* data, std::size_t size, std::size_t alignment = 1);
  Status violate(const std::string& rule);
  std::uint64_t random();

  /// Calls `step` with the queue, or if that is capturing, at each replay.
  void submit(Queue& queue, SimulatedGraph::Step step);
  /// Frees memory without waiting for the device.
  Status unmap(void* data);

  /// These are the program's. A graph lasts as long as the simulation, but holds no tokens once it
  /// has been destroyed.
  SimulatedGraph& begin_capture(StreamHandle stream);
  bool try_end_capture(SimulatedGraph& graph);
  Status end_capture(SimulatedGraph& graph);
  void destroy_graph(SimulatedGraph& graph);
  /// Waits for every stream, which unlike synchronize() is allowed during a capture.
  void drain();

  SimulatedNccl& network() { return *network_; }
  [[nodiscard]] std::vector<std::string> violations() const;
  /// The devices that have been given a context.
  [[nodiscard]] std::set<int> contexts() const;
  /// Streams, events, blocks of memory and communicators that have not been released.
  [[nodiscard]] std::size_t resources_held() const;

  const Simulation setup;
  Counts counts;

 private:
  /// What an EventHandle points to.
  struct EventState {
    int ordinal;
    bool is_timed;
    Queue::Mark last_record;
    /// In place of that, if the last record was captured.
    SimulatedGraph* graph = nullptr;
    std::size_t record_in_graph = 0;
  };

  /// As in CUDA, a thread that has set no device gets device 0.
  int ordinal();
  Status allocate_now(int ordinal, void*& data, std::size_t size);
  /// Records a violation and returns nothing unless the event is alive, and has been recorded
  /// outside any capture.
  std::optional<Queue::Mark> last_record_of(EventHandle event);
  template <typename Work>
  Status enqueue(StreamHandle stream, Work work);

  std::uint64_t serial_;
  SimulatedMemory memory_;
  std::unique_ptr<SimulatedNccl> network_;
  gpu::nccl::Library library_;

  mutable std::recursive_mutex mutex_;
  std::mt19937_64 random_;
  std::vector<std::string> violations_;
  std::set<int> contexts_;
  std::map<EventHandle, std::unique_ptr<EventState>> events_;
  std::set<StreamHandle> streams_;
  std::map<int, Queue*> default_queues_;
  Queue* all_streams_ = nullptr;  // waits for the others, in record_all()
  std::deque<SimulatedGraph> graphs_;
  std::deque<Queue> queues_;  // last, so that their threads end first
};

}  // namespace roundel::test
