#include "tests/support/simulated_gpu/simulated_nccl.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <bit>
#include <utility>

#include "tests/support/simulated_gpu/message_files.hpp"
#include "tests/support/simulated_gpu/nccl_arithmetic.hpp"

namespace roundel::test {
namespace {

using gpu::StreamHandle;
using gpu::nccl::Comm;
using gpu::nccl::Op;
using gpu::nccl::Result;
using gpu::nccl::Type;
using gpu::nccl::UniqueId;
using Kind = NcclCall::Kind;

// The releases in which NCCL's non-blocking communicators changed.
constexpr int kAbortsFromAnyThread = 21900;
constexpr int kLeavesItsGroupStale = 21900;
constexpr int kConnectsCollectivesLate = 22200;
constexpr int kAlwaysLaunchesInBackground = 22300;
constexpr int kSparesDevice0 = 22400;
constexpr int kPollClearsTheGroup = 22600;

constexpr int kRegistersBuffers = 21900;

/// A negative number for the algorithm of a collective, which NCCL chooses by its size.
int algorithm_of(const NcclCall& call) {
  return -1 - static_cast<int>(std::bit_width(call.count * size_of(call.type)) / 4);
}

const char* error_string(Result result) {
  return result == Result::kRemoteError ? "remote process exited or there was a network error"
                                        : "invalid usage";
}

// NOLINTBEGIN(concurrency-mt-unsafe): as NCCL does
/// On first use NCCL copies its nccl.conf into the environment. SIMULATED_CONFIGURED_ALGO imitates
/// that file.
void read_configuration() {
  if (const char* value = std::getenv("SIMULATED_CONFIGURED_ALGO")) setenv("NCCL_ALGO", value, 0);
}
// NOLINTEND(concurrency-mt-unsafe)

bool is_launch_thread() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return std::string_view(name.data()) == "roundel-nccl";
}

Result make_unique_id(UniqueId* id) {
  read_configuration();
  static std::atomic<int> last{0};
  *id = {};
  fmt::format_to(id->bytes.data(), "{}x{}", getpid(), ++last);
  return Result::kSuccess;
}

}  // namespace

gpu::nccl::Table SimulatedNccl::table(int version) {
  gpu::nccl::Table table{
      .get_version = nullptr,
      .get_error_string = error_string,
      .get_last_error =
          [](Comm comm) { return comm == nullptr ? "" : state_of(comm).last_error.c_str(); },
      .get_unique_id = make_unique_id,
      .comm_init_rank_config =
          [](Comm* comm, int group_size, UniqueId id, int group_rank, gpu::nccl::Config* config) {
            return SimulatedGpu::of_this_thread()->network().open(comm, group_size, id, group_rank,
                                                                  *config);
          },
      .comm_get_async_error =
          [](Comm comm, Result* state) {
            *state = state_of(comm).owner->poll(state_of(comm));
            return Result::kSuccess;
          },
      .comm_finalize = [](Comm comm) { return state_of(comm).owner->finalize(state_of(comm)); },
      .comm_destroy = [](Comm comm) { return state_of(comm).owner->close(state_of(comm), false); },
      .comm_abort = [](Comm comm) { return state_of(comm).owner->close(state_of(comm), true); },
      .mem_alloc =
          [](void** data, std::size_t size) {
            return SimulatedGpu::of_this_thread()->network().allocate(data, size);
          },
      .mem_free = [](void* data) { return SimulatedGpu::of_this_thread()->network().free(data); },
      .comm_register =
          [](Comm comm, void* data, std::size_t size, void** registration) {
            *registration = data;
            return state_of(comm).owner->register_buffer(state_of(comm),
                                                         {static_cast<std::byte*>(data), size});
          },
      .comm_deregister =
          [](Comm comm, void* /*registration*/) {
            return state_of(comm).owner->register_buffer(state_of(comm), {});
          },
      .group_start =
          [] {
            ++group().depth;
            return Result::kSuccess;
          },
      .group_end = end_group,
      .all_reduce =
          [](const void* in, void* out, std::size_t count, Type type, Op op, Comm comm,
             StreamHandle on) {
            return add(comm, on, {Kind::kAllReduce, in, out, count, type, op});
          },
      .reduce_scatter =
          [](const void* in, void* out, std::size_t count, Type type, Op op, Comm comm,
             StreamHandle on) {
            return add(comm, on, {Kind::kReduceScatter, in, out, count, type, op});
          },
      .broadcast =
          [](const void* in, void* out, std::size_t count, Type type, int root, Comm comm,
             StreamHandle on) {
            return add(comm, on, {Kind::kBroadcast, in, out, count, type, {}, root});
          },
      .all_gather =
          [](const void* in, void* out, std::size_t count, Type type, Comm comm, StreamHandle on) {
            return add(comm, on, {Kind::kAllGather, in, out, count, type});
          },
      .send =
          [](const void* in, std::size_t count, Type type, int peer, Comm comm, StreamHandle on) {
            return add(comm, on, {Kind::kSend, in, nullptr, count, type, {}, peer});
          },
      .recv =
          [](void* out, std::size_t count, Type type, int peer, Comm comm, StreamHandle on) {
            return add(comm, on, {Kind::kRecv, nullptr, out, count, type, {}, peer});
          },
  };
  if (version < kRegistersBuffers) {
    table.mem_alloc = nullptr;
    table.mem_free = nullptr;
    table.comm_register = nullptr;
    table.comm_deregister = nullptr;
  }
  return table;
}

void SimulatedNccl::abort_all() {
  is_ending_ = true;
  const std::lock_guard lock(mutex_);
  for (CommState& communicator : communicators_) communicator.is_aborted = true;
}

std::size_t SimulatedNccl::open_communicators() const {
  const std::lock_guard lock(mutex_);
  return static_cast<std::size_t>(std::count_if(communicators_.begin(), communicators_.end(),
                                                [](const CommState& one) { return one.is_open; }));
}

std::vector<NcclCall> SimulatedNccl::calls() const {
  const std::lock_guard lock(mutex_);
  return calls_;
}

std::string SimulatedNccl::algorithm() const {
  const std::lock_guard lock(mutex_);
  return algorithm_;
}

SimulatedNccl::GroupedCalls& SimulatedNccl::group() {
  thread_local GroupedCalls own;
  return own;
}

SimulatedNccl::CommState& SimulatedNccl::state_of(Comm comm) {
  return *reinterpret_cast<CommState*>(comm);
}

Result SimulatedNccl::add(Comm comm, StreamHandle stream, NcclCall call) {
  CommState& communicator = state_of(comm);
  if (group().depth == 0 && !call.is_collective()) {
    communicator.owner->gpu_->violate("a send or receive was made outside a group");
    return Result::kInvalidUsage;
  }
  ++group().depth;
  group().communicator = &communicator;
  group().stream = stream;
  group().calls.push_back(std::move(call));
  return end_group();
}

Result SimulatedNccl::end_group() {
  if (--group().depth != 0 || group().calls.empty()) return Result::kSuccess;
  GroupedCalls ended = std::exchange(group(), {});
  return ended.communicator->owner->launch(*ended.communicator, ended.stream,
                                           std::move(ended.calls));
}

Result SimulatedNccl::open(Comm* comm, int group_size, const UniqueId& id, int group_rank,
                           const gpu::nccl::Config& config) {
  std::unique_lock lock(mutex_);
  read_configuration();
  const char* algorithm = std::getenv("NCCL_ALGO");  // NOLINT(concurrency-mt-unsafe): as NCCL does
  algorithm_ = algorithm == nullptr ? "" : algorithm;
  CommState& communicator = communicators_.emplace_back();
  communicator.owner = this;
  communicator.id = id.bytes.data();
  communicator.ordinal = gpu_->current_device().value_or(0);
  communicator.group_rank = static_cast<std::size_t>(group_rank);
  communicator.processes.resize(static_cast<std::size_t>(group_size));
  communicator.blocks = gpu_->setup.nccl_blocks.value_or(config.blocking != 0);
  *comm = reinterpret_cast<Comm>(&communicator);
  if (has_stale_group(communicator)) return Result::kInvalidUsage;
  note_background_call(communicator);
  lock.unlock();
  const Result result = begin(communicator, [&] { return have_all_arrived(communicator, "open"); });
  return communicator.blocks ? result : Result::kInProgress;
}

bool SimulatedNccl::have_all_arrived(CommState& communicator, const std::string& call_name) {
  const Simulation& setup = gpu_->setup;
  const auto file_of = [&](std::size_t group_rank) {
    return setup.message_folder / fmt::format("{}.{}.{}", communicator.id, call_name, group_rank);
  };
  if (!std::filesystem::exists(file_of(communicator.group_rank))) {
    write_atomically(
        file_of(communicator.group_rank),
        fmt::format("{} {} {}", setup.process, setup.nccl_host,
                    setup.visible_gpus[static_cast<std::size_t>(communicator.ordinal)]));
  }
  std::set<std::string> gpus;
  for (std::size_t group_rank = 0; group_rank < communicator.processes.size(); ++group_rank) {
    const std::optional<std::string> entry = read_if_exists(file_of(group_rank));
    if (!entry) return false;
    communicator.processes[group_rank] = std::stoi(*entry);
    gpus.insert(entry->substr(entry->find(' ')));
  }
  if (gpus.size() != communicator.processes.size()) {
    communicator.last_error = "Duplicate GPU detected";
    communicator.error = Result::kInvalidUsage;
  }
  return true;
}

bool SimulatedNccl::have_peers_arrived(const CommState& communicator,
                                       const std::vector<int>& peers) {
  const auto file_of = [&](auto from, auto to) {
    return gpu_->setup.message_folder / fmt::format("{}.connect.{}.{}", communicator.id, from, to);
  };
  for (const int peer : peers) {
    const std::filesystem::path own = file_of(communicator.group_rank, peer);
    if (!std::filesystem::exists(own)) write_atomically(own, "");
  }
  return std::ranges::all_of(peers, [&](int peer) {
    return std::filesystem::exists(file_of(peer, communicator.group_rank));
  });
}

Result SimulatedNccl::allocate(void** data, std::size_t size) {
  const bool fails =
      !gpu_->setup.nccl_can_allocate || gpu_->allocate(*data, size) != gpu::Status::kSuccess;
  return fails ? Result::kInvalidUsage : Result::kSuccess;
}

Result SimulatedNccl::free(void* data) {
  const std::lock_guard lock(mutex_);
  for (const CommState& communicator : communicators_) {
    if (communicator.is_open && communicator.registered.data() == data) {
      gpu_->violate("a buffer was freed while it was registered");
    }
  }
  gpu_->unmap(data);
  return Result::kSuccess;
}

Result SimulatedNccl::register_buffer(CommState& communicator, std::span<std::byte> buffer) {
  const std::lock_guard lock(mutex_);
  if (!is_usable(communicator) || !gpu_->setup.nccl_can_register) return Result::kInvalidUsage;
  communicator.registered = buffer;
  return Result::kSuccess;
}

Result SimulatedNccl::launch(CommState& communicator, StreamHandle stream,
                             std::vector<NcclCall> calls) {
  std::unique_lock lock(mutex_);
  if (!is_usable(communicator) || has_stale_group(communicator)) return Result::kInvalidUsage;
  Queue* queue = gpu_->queue_of(stream);
  if (queue == nullptr) return Result::kInvalidUsage;
  if (std::exchange(is_launching_, true)) {
    gpu_->violate("a launch began while another on this GPU was in progress");
  }

  const int version = gpu_->setup.nccl_version;
  const bool is_captured = queue->capture != nullptr;
  bool connects = false;
  std::vector<int> new_peers;
  for (NcclCall& call : calls) {
    if (communicator.connected.insert(call.is_collective() ? algorithm_of(call) : call.peer)
            .second) {
      connects = connects || !call.is_collective() || version >= kConnectsCollectivesLate;
      if (!call.is_collective()) new_peers.push_back(call.peer);
    }
    call.communicator = communicator.id;
    call.group_size = communicator.processes.size();
    call.group_rank = communicator.group_rank;
    call.is_captured = is_captured;
    call.registered_offset = call.offset_in(communicator.registered);
    if (call.overlaps_wrongly()) gpu_->violate("NCCL's buffers overlap, and are not in place");
    calls_.push_back(call);
    gpu_->counts.add(Counted::kNcclCalls);
    gpu_->counts.add(Counted::kSentBytes, call.bytes_sent());
  }
  if (connects && gpu_->setup.connects_on_launch_thread && !is_launch_thread()) {
    gpu_->violate("NCCL had to connect on a thread that must not block");
  }
  if (is_captured) gpu_->give_to_graph(stream, communicator.in_graphs);
  gpu_->counts.add(Counted::kNcclLaunches);
  if (is_launch_thread()) gpu_->counts.add(Counted::kHandOvers);
  if (gpu_->setup.only_counts) calls.clear();
  if ((connects || version >= kAlwaysLaunchesInBackground) && !communicator.blocks) {
    gpu_->counts.add(Counted::kHandOvers);
    note_background_call(communicator);
    if (version >= kLeavesItsGroupStale && version < kPollClearsTheGroup) {
      left_in_group_[std::this_thread::get_id()] = &communicator;
    }
  }
  queue->awaits_nccl = true;
  lock.unlock();
  return begin(communicator, [this, &communicator, queue, new_peers, calls = std::move(calls)] {
    if (!communicator.is_aborted && !have_peers_arrived(communicator, new_peers)) return false;
    gpu_->submit(*queue,
                 [this, &communicator, calls](Queue& own) { enqueue(communicator, own, calls); });
    queue->awaits_nccl = false;
    is_launching_ = false;
    return true;
  });
}

void SimulatedNccl::enqueue(CommState& communicator, Queue& queue, std::vector<NcclCall> calls) {
  const std::lock_guard lock(mutex_);
  const int self = gpu_->setup.process;
  for (NcclCall& call : calls) {
    for (std::size_t group_rank = 0; group_rank < call.group_size; ++group_rank) {
      if (!call.is_collective() && static_cast<int>(group_rank) != call.peer) continue;
      const int other = communicator.processes[group_rank];
      if (call.kind != Kind::kRecv) {
        call.outgoing_files.push_back(next_message_file(self, other, true));
      }
      if (call.kind != Kind::kSend) {
        call.incoming_files.push_back(next_message_file(other, self, false));
      }
    }
  }
  queue.push([this, &communicator, &queue, calls = std::move(calls)] {
    if (is_cut_off_) communicator.error = Result::kRemoteError;
    if (!run_nccl_kernel(*gpu_, queue, calls, communicator.is_aborted, is_cut_off_)) {
      communicator.error = Result::kInvalidUsage;
    }
  });
}

Result SimulatedNccl::finalize(CommState& communicator) {
  if (!is_usable(communicator) || has_stale_group(communicator)) return Result::kInvalidUsage;
  if (communicator.in_graphs.use_count() > 1) {
    gpu_->violate("a communicator was closed while a graph had it, which waits for ever");
  }
  return begin(communicator, [this, &communicator] {
    return communicator.is_finalized = have_all_arrived(communicator, "finalize");
  });
}

Result SimulatedNccl::close(CommState& communicator, bool aborts) {
  {
    const std::lock_guard lock(mutex_);
    if (!communicator.is_open) gpu_->violate("a communicator was closed twice");
    if (!aborts && !communicator.is_finalized) {
      gpu_->violate("a communicator was destroyed before it had been finalized");
    }
    if (communicator.pending && communicator.caller != std::this_thread::get_id() &&
        !communicator.blocks && gpu_->setup.nccl_version < kAbortsFromAnyThread) {
      gpu_->violate("a call in progress was aborted from another thread");
    }
    communicator.is_open = false;
    communicator.is_aborted = aborts;
    // A launch that was in progress is let through, to find that it has been aborted.
    if (communicator.pending) std::exchange(communicator.pending, nullptr)();
  }
  gpu_->drain();  // since it frees device memory
  while (communicator.in_graphs.use_count() > 1 && !is_ending_) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return Result::kSuccess;
}

Result SimulatedNccl::poll(CommState& communicator) {
  const std::lock_guard lock(mutex_);
  if (!communicator.is_open) gpu_->violate("a communicator was used after it had been closed");
  if (communicator.pending) {
    const bool dawdles = !communicator.blocks && gpu_->random() % 2 == 0;
    if (dawdles || !communicator.pending()) return Result::kInProgress;
    communicator.pending = nullptr;
  }
  if (communicator.error == Result::kRemoteError) communicator.last_error = "connection closed";
  return communicator.error;
}

Result SimulatedNccl::begin(CommState& communicator, std::function<bool()> condition) {
  {
    const std::lock_guard lock(mutex_);
    communicator.pending = std::move(condition);
    communicator.caller = std::this_thread::get_id();
  }
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    const std::lock_guard lock(mutex_);
    if (communicator.blocks && communicator.is_aborted) return Result::kRemoteError;
    const Result state = poll(communicator);
    if (!communicator.blocks || state != Result::kInProgress) return state;
  }
}

void SimulatedNccl::note_background_call(CommState& communicator) {
  if (communicator.blocks || gpu_->setup.nccl_version >= kSparesDevice0) return;
  // The new thread restores the device that it began with, which makes a context there.
  std::thread([this] { gpu_->set_device(0); }).join();
}

// Only another call on the same communicator clears NCCL's thread-local group state. A call on any
// other communicator follows a dangling pointer.
bool SimulatedNccl::has_stale_group(const CommState& next) {
  const std::lock_guard lock(mutex_);
  const auto left = left_in_group_.extract(std::this_thread::get_id());
  if (left.empty() || left.mapped() == &next) return false;
  gpu_->violate(
      "a second communicator was used after a background launch, which crashes this NCCL");
  return true;
}

bool SimulatedNccl::is_usable(const CommState& communicator) {
  const std::lock_guard lock(mutex_);
  if (!communicator.is_open || communicator.is_finalized) {
    gpu_->violate("a communicator was used after it had been closed");
  } else if (communicator.pending) {
    gpu_->violate("an NCCL call was made while the last was in progress");
  } else if (gpu_->current_device() != communicator.ordinal) {
    gpu_->violate("a communicator was used with the wrong current device");
  } else {
    return true;
  }
  return false;
}

std::filesystem::path SimulatedNccl::next_message_file(int from, int to, bool outgoing) {
  return gpu_->setup.message_folder /
         fmt::format("{}-{}-{}", from, to, ++message_counts_[{from, to, outgoing}]);
}

}  // namespace roundel::test
