#include "tests/support/simulated_gpu/simulated_nccl.hpp"

#include <fmt/format.h>
#include <unistd.h>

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

gpu::nccl::Table SimulatedNccl::table() {
  return {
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
      .red_op_create_pre_mul_sum =
          [](Op* op, void* scalar, Type type, gpu::nccl::Residence /*on the host*/, Comm comm) {
            return state_of(comm).owner->create_op(state_of(comm), op, type, scalar);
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
}

void SimulatedNccl::abort_all() {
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
  return begin(communicator, [&] { return have_all_arrived(communicator, "open"); });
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

Result SimulatedNccl::create_op(CommState& communicator, Op* op, Type type, const void* scalar) {
  const std::lock_guard lock(mutex_);
  if (!is_usable(communicator)) return Result::kInvalidUsage;
  // No two communicators give out the same number, so one that is used on another is caught.
  static std::atomic<int> last{100};
  *op = static_cast<Op>(++last);
  communicator.created_ops[*op] = {type, {static_cast<const char*>(scalar), size_of(type)}};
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

  const int self = gpu_->setup.process;
  const int version = gpu_->setup.nccl_version;
  bool is_in_background = version >= kAlwaysLaunchesInBackground;
  for (NcclCall& call : calls) {
    const bool connects =
        communicator.connected.insert(call.is_collective() ? -1 : call.peer).second;
    if (connects && (!call.is_collective() || version >= kConnectsCollectivesLate)) {
      is_in_background = true;
    }
    if (call.op > Op::kMin) {
      const auto created = communicator.created_ops.find(std::exchange(call.op, Op::kSum));
      if (created == communicator.created_ops.end() || created->second.first != call.type) {
        gpu_->violate("an operator was used with another communicator or type than its own");
      } else {
        call.scalar = created->second.second;
      }
    }
    call.communicator = communicator.id;
    call.group_size = communicator.processes.size();
    call.group_rank = communicator.group_rank;
    if (call.overlaps_wrongly()) gpu_->violate("NCCL's buffers overlap, and are not in place");
    calls_.push_back(call);
    gpu_->counts.add(Counted::kNcclCalls);
    gpu_->counts.add(Counted::kSentBytes, call.bytes_sent());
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
  gpu_->counts.add(Counted::kNcclLaunches);
  if (is_launch_thread()) gpu_->counts.add(Counted::kHandOvers);
  if (gpu_->setup.only_counts) calls.clear();
  if (is_in_background && !communicator.blocks) {
    gpu_->counts.add(Counted::kHandOvers);
    note_background_call(communicator);
    if (version >= kLeavesItsGroupStale && version < kPollClearsTheGroup) {
      left_in_group_[std::this_thread::get_id()] = &communicator;
    }
  }
  queue->awaits_nccl = true;
  lock.unlock();
  return begin(communicator, [this, &communicator, queue, calls = std::move(calls)] {
    queue->push([this, &communicator, queue, calls] {
      if (is_cut_off_) communicator.error = Result::kRemoteError;
      if (!run_nccl_kernel(*gpu_, *queue, calls, communicator.is_aborted, is_cut_off_)) {
        communicator.error = Result::kInvalidUsage;
      }
    });
    queue->awaits_nccl = false;
    is_launching_ = false;
    return true;
  });
}

Result SimulatedNccl::finalize(CommState& communicator) {
  if (!is_usable(communicator) || has_stale_group(communicator)) return Result::kInvalidUsage;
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
        (communicator.blocks || gpu_->setup.nccl_version < kAbortsFromAnyThread)) {
      gpu_->violate("a call in progress was aborted from another thread");
    }
    communicator.is_open = false;
    communicator.is_aborted = aborts;
    // A launch that was in progress is let through, to find that it has been aborted.
    if (communicator.pending) std::exchange(communicator.pending, nullptr)();
  }
  gpu_->synchronize();  // since it frees device memory
  return Result::kSuccess;
}

Result SimulatedNccl::poll(CommState& communicator) {
  const std::lock_guard lock(mutex_);
  if (!communicator.is_open) gpu_->violate("a communicator was used after it had been closed");
  if (communicator.pending) {
    if (gpu_->random() % 2 == 0 || !communicator.pending()) return Result::kInProgress;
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
  Result state = poll(communicator);
  for (; communicator.blocks && state == Result::kInProgress; state = poll(communicator)) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return state;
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
