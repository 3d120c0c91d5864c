#include "tests/support/simulated_gpu/simulated_gpu.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "ops/dtype.hpp"
#include "tests/support/simulated_gpu/run_kernel.hpp"
#include "tests/support/simulated_gpu/simulated_nccl.hpp"

namespace roundel::test {
namespace {

using gpu::Status;

constexpr auto kInvalidValue = static_cast<Status>(1);

/// A thread's current device, and the simulated process that the device belongs to.
struct ThreadContext {
  SimulatedGpu* process = nullptr;
  std::uint64_t serial = 0;  // since a later process may have the same address
  int ordinal = 0;
};

thread_local ThreadContext context;
std::atomic<std::uint64_t> last_serial{0};

}  // namespace

SimulatedGpu::SimulatedGpu(Simulation simulation)
    : setup(std::move(simulation)),
      serial_(++last_serial),
      network_(std::make_unique<SimulatedNccl>(*this)),
      library_{SimulatedNccl::table(setup.nccl_version), setup.nccl_version,
               setup.nccl_version == 0 ? "no NCCL (simulated)" : ""},
      random_(setup.seed) {}

SimulatedGpu::~SimulatedGpu() { network_->abort_all(); }

std::string SimulatedGpu::describe(Status status) {
  const std::lock_guard lock(mutex_);
  if (status == kInvalidValue && !violations_.empty()) return violations_.back();
  return "simulated error " + std::to_string(static_cast<int>(status));
}

Status SimulatedGpu::count_devices(int& count) {
  if (setup.driver < versions().toolkit) return Status::kInsufficientDriver;
  count = static_cast<int>(setup.visible_gpus.size());
  return count == 0 ? Status::kNoDevice : Status::kSuccess;
}

Status SimulatedGpu::describe_device(int ordinal, gpu::DeviceInfo& info) {
  info = {"Simulated GPU", setup.visible_gpus.at(static_cast<std::size_t>(ordinal)),
          setup.architecture};
  return Status::kSuccess;
}

std::optional<int> SimulatedGpu::current_device() {
  return context.serial == serial_ ? std::optional(context.ordinal) : std::nullopt;
}

Status SimulatedGpu::set_device(int ordinal) {
  if (ordinal < 0 || ordinal >= std::ssize(setup.visible_gpus)) return violate("no such device");
  context = {this, serial_, ordinal};
  const std::lock_guard lock(mutex_);
  contexts_.insert(ordinal);
  return Status::kSuccess;
}

Status SimulatedGpu::prepare_device() {
  ordinal();
  return setup.architecture < 80 ? Status::kNoKernelImage : Status::kSuccess;
}

Status SimulatedGpu::create_stream(StreamHandle& stream) {
  const std::lock_guard lock(mutex_);
  stream = reinterpret_cast<StreamHandle>(&queues_.emplace_back(ordinal(), random()));
  streams_.insert(stream);
  return Status::kSuccess;
}

Status SimulatedGpu::destroy_stream(StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  ordinal();
  return streams_.erase(stream) == 1 ? Status::kSuccess : violate("a stream was destroyed twice");
}

Status SimulatedGpu::capture_of(StreamHandle stream, gpu::CaptureId& capture) {
  const std::lock_guard lock(mutex_);
  const Queue* queue =
      streams_.contains(stream) ? reinterpret_cast<Queue*>(stream) : queue_of(stream);
  if (queue == nullptr) return kInvalidValue;
  const SimulatedGraph* graph = queue->capture;
  capture = graph == nullptr ? gpu::kNoCapture : graph->id;
  return Status::kSuccess;
}

Status SimulatedGpu::give_to_graph(StreamHandle stream, std::shared_ptr<void> token) {
  const std::lock_guard lock(mutex_);
  SimulatedGraph* graph = reinterpret_cast<Queue*>(stream)->capture;
  if (graph == nullptr) return violate("a token was given to a stream that is not capturing");
  graph->tokens.push_back(std::move(token));
  return Status::kSuccess;
}

SimulatedGraph& SimulatedGpu::begin_capture(StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  if (stream == nullptr) violate("the default stream cannot capture");
  return graphs_.emplace_back(graphs_.size() + 1, *queue_of(stream));
}

bool SimulatedGpu::try_end_capture(SimulatedGraph& graph) {
  const std::lock_guard lock(mutex_);
  return graph.end([this]() -> Queue& { return queues_.emplace_back(ordinal(), random()); });
}

Status SimulatedGpu::end_capture(SimulatedGraph& graph) {
  if (try_end_capture(graph)) return Status::kSuccess;
  return violate("a capture has ended with work that its stream has not waited for");
}

void SimulatedGpu::destroy_graph(SimulatedGraph& graph) {
  drain();
  const std::lock_guard lock(mutex_);
  graph.tokens.clear();
}

Status SimulatedGpu::create_event(EventHandle& event, bool is_timed) {
  const std::lock_guard lock(mutex_);
  counts.add(Counted::kNewEvents);
  auto state = std::make_unique<EventState>(EventState{ordinal(), is_timed, {}});
  event = reinterpret_cast<EventHandle>(state.get());
  events_[event] = std::move(state);
  return Status::kSuccess;
}

Status SimulatedGpu::destroy_event(EventHandle event) {
  const std::lock_guard lock(mutex_);
  ordinal();
  return events_.erase(event) == 1 ? Status::kSuccess : violate("an event was destroyed twice");
}

Status SimulatedGpu::record(EventHandle event, StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return kInvalidValue;
  const auto found = events_.find(event);
  if (found == events_.end() || found->second->ordinal != queue->ordinal()) {
    return violate("an event was recorded that is not of the stream's device");
  }
  counts.add(Counted::kEventCalls);
  EventState& state = *found->second;
  state.graph = queue->capture;
  if (state.graph == nullptr) {
    state.last_record = queue->mark();
  } else {
    state.record_in_graph = state.graph->record(*queue);
  }
  return Status::kSuccess;
}

Status SimulatedGpu::record_all(EventHandle event) {
  if (setup.driver < gpu::kRecordsAllStreams) return Status::kInsufficientDriver;
  const std::lock_guard lock(mutex_);
  if (all_streams_ == nullptr) all_streams_ = &queues_.emplace_back(ordinal(), random());
  for (Queue& queue : queues_) {
    if (queue.capture != nullptr) return violate("all streams were recorded during a capture");
    if (queue.ordinal() == ordinal()) all_streams_->push([mark = queue.mark()] { mark.wait(); });
  }
  *events_.at(event) = {ordinal(), false, all_streams_->mark()};
  return Status::kSuccess;
}

Status SimulatedGpu::wait(StreamHandle stream, EventHandle event) {
  const std::lock_guard lock(mutex_);
  Queue* waiter = queue_of(stream);
  if (waiter == nullptr) return kInvalidValue;
  const auto found = events_.find(event);
  SimulatedGraph* const graph = found == events_.end() ? nullptr : found->second->graph;
  if (waiter->capture != nullptr && waiter->capture != graph) {
    return violate("a capture waited for work outside it");
  }
  if (graph != nullptr && !graph->has_ended()) {
    graph->wait(*waiter, found->second->record_in_graph);
    return Status::kSuccess;
  }
  const std::optional<Queue::Mark> mark = last_record_of(event);
  if (!mark) return kInvalidValue;
  counts.add(Counted::kEventCalls);
  return enqueue(stream, [this, mark = *mark](const Queue& queue) {
    using Omit = Simulation::Omit;
    const Omit kind =
        queue.is_the_programs ? Omit::kWaitsOfTheProgramsStreams : Omit::kWaitsOfOurStreams;
    if (setup.omit != kind) mark.wait();
  });
}

Status SimulatedGpu::query(EventHandle event) {
  const std::optional<Queue::Mark> mark = last_record_of(event);
  if (!mark) return kInvalidValue;
  const bool is_ready = mark->wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return is_ready ? Status::kSuccess : Status::kNotReady;
}

Status SimulatedGpu::elapsed(float& milliseconds, EventHandle from, EventHandle to) {
  for (const EventHandle event : {from, to}) {
    if (const Status status = query(event); status != Status::kSuccess) return status;
  }
  const std::lock_guard lock(mutex_);
  const EventState& first = *events_.at(from);
  const EventState& last = *events_.at(to);
  if (!first.is_timed || !last.is_timed) return violate("an event without timing was timed");
  const auto time = last.last_record.get() - first.last_record.get();
  milliseconds = std::chrono::duration<float, std::milli>(time).count();
  return Status::kSuccess;
}

Status SimulatedGpu::allocate(void*& data, std::size_t size) {
  return allocate_now(ordinal(), data, size);
}

Status SimulatedGpu::allocate_pinned(void*& data, std::size_t size) {
  ordinal();
  return allocate_now(SimulatedMemory::kPinned, data, size);
}

Status SimulatedGpu::free(void* data) {
  const Status status = synchronize();
  return status == Status::kSuccess ? unmap(data) : status;
}

Status SimulatedGpu::unmap(void* data) {
  return memory_.set_live(data, false) ? Status::kSuccess : violate("memory was freed twice");
}

Status SimulatedGpu::allocate_async(void*& data, std::size_t size, StreamHandle stream) {
  data = memory_.allocate(ordinal(), size, setup.capacity);
  if (data == nullptr) return Status::kOutOfMemory;
  return enqueue(stream, [this, data](const Queue& /*queue*/) { memory_.set_live(data, true); });
}

Status SimulatedGpu::free_async(void* data, StreamHandle stream) {
  return enqueue(stream, [this, data](const Queue& /*queue*/) {
    if (!memory_.set_live(data, false)) {
      violate("memory was freed twice, or before it was allocated");
    }
  });
}

Status SimulatedGpu::clear(void* data, std::size_t size, StreamHandle stream) {
  return enqueue(stream, [this, data, size](const Queue& queue) {
    if (allows(queue, data, size)) std::memset(data, 0, size);
  });
}

Status SimulatedGpu::copy(void* to, const void* from, std::size_t size, StreamHandle stream) {
  return enqueue(stream, [this, to, from, size](const Queue& queue) {
    // Unlike a kernel, a copy may have ordinary host memory at either end.
    const std::string fault = memory_.fault(to, size, queue.ordinal(), true) +
                              memory_.fault(from, size, queue.ordinal(), true);
    if (fault.empty()) {
      std::memcpy(to, from, size);
    } else {
      violate(fault);
    }
  });
}

Status SimulatedGpu::convert(const gpu::ConvertBatch& batch, StreamHandle stream) {
  if (batch.blocks() == 0) return violate("a kernel was launched with no blocks");
  const gpu::KernelSizes sizes = gpu::KernelSizes::of(batch.conversion);
  counts.add(Counted::kKernels);
  for (const auto& run : std::span(batch.runs, batch.size)) {
    counts.add(Counted::kKernelBytes, run.count * sizes.to);
    const auto addresses =
        reinterpret_cast<std::uintptr_t>(run.from) | reinterpret_cast<std::uintptr_t>(run.to);
    if (addresses % sizeof(gpu::WidestWord) != 0) counts.add(Counted::kNarrowRuns);
  }
  if (setup.only_counts) return Status::kSuccess;
  return enqueue(stream, [this, batch, sizes](const Queue& queue) {
    const gpu::Conversion& how = batch.conversion;
    const std::size_t other_terms =
        how.terms == 0 ? 0 : std::size_t{how.terms - 1} * how.term_stride;
    for (const gpu::ConvertBatch::TiledRun& run : std::span(batch.runs, batch.size)) {
      if (!allows(queue, run.from, (other_terms + run.count) * sizes.from, sizes.from)) return;
      if (!allows(queue, run.to, run.count * sizes.to, sizes.to)) return;
    }
    run_kernel(batch);
    counts.add(Counted::kFinishedKernels);
  });
}

Status SimulatedGpu::copy_strided(const gpu::StridedCopy& copy, StreamHandle stream) {
  counts.add(Counted::kKernels);
  return enqueue(stream, [this, copy](const Queue& queue) {
    using Dimension = gpu::StridedCopy::Dimension;
    const auto allows_all = [&](const void* origin, std::int64_t Dimension::*stride) {
      std::int64_t lowest = 0;
      std::int64_t highest = 0;
      for (const Dimension& dimension : std::span(copy.dimensions, copy.size)) {
        (dimension.*stride < 0 ? lowest : highest) += dimension.*stride * (dimension.extent - 1);
      }
      return allows(queue, static_cast<const std::byte*>(origin) + lowest * copy.word_size,
                    static_cast<std::size_t>(highest - lowest + 1) * copy.word_size,
                    copy.word_size);
    };
    if (allows_all(copy.from, &Dimension::from_stride) &&
        allows_all(copy.to, &Dimension::to_stride)) {
      run_kernel(copy);
    }
  });
}

SimulatedGpu* SimulatedGpu::of_this_thread() { return context.process; }

Queue* SimulatedGpu::queue_of(StreamHandle stream) {
  const std::lock_guard lock(mutex_);
  auto* queue = reinterpret_cast<Queue*>(stream);
  if (stream == nullptr) {
    Queue*& fallback = default_queues_[ordinal()];
    if (fallback == nullptr) fallback = &queues_.emplace_back(ordinal(), random());
    fallback->is_the_programs = true;
    queue = fallback;
  }
  if (stream != nullptr && !streams_.contains(stream)) {
    violate("a stream was used that is not alive");
  } else if (queue->ordinal() != ordinal()) {
    violate("a stream was used with the wrong current device");
  } else if (queue->awaits_nccl) {
    violate("a stream was used while a launch of NCCL's on it was in progress");
  } else {
    return queue;
  }
  return nullptr;
}

bool SimulatedGpu::allows(const Queue& queue, const void* data, std::size_t size,
                          std::size_t alignment) {
  std::string fault = memory_.fault(data, size, queue.ordinal(), setup.allows_foreign_memory);
  if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0) fault = "a misaligned access";
  if (!fault.empty()) violate(fault);
  return fault.empty();
}

Status SimulatedGpu::violate(const std::string& rule) {
  const std::lock_guard lock(mutex_);
  violations_.push_back(rule);
  return kInvalidValue;
}

std::uint64_t SimulatedGpu::random() {
  const std::lock_guard lock(mutex_);
  return random_();
}

void SimulatedGpu::submit(Queue& queue, SimulatedGraph::Step step) {
  std::unique_lock lock(mutex_);
  if (SimulatedGraph* graph = queue.capture) return graph->add(queue, std::move(step));
  lock.unlock();
  step(queue);
}

Status SimulatedGpu::synchronize() {
  {
    const std::lock_guard lock(mutex_);
    if (!std::ranges::all_of(graphs_, &SimulatedGraph::has_ended)) {
      return violate("the device was synchronised during a capture");
    }
  }
  drain();
  return Status::kSuccess;
}

void SimulatedGpu::drain() {
  std::vector<Queue::Mark> marks;
  {
    const std::lock_guard lock(mutex_);
    for (Queue& queue : queues_) marks.push_back(queue.mark());
  }
  for (const Queue::Mark& mark : marks) mark.wait();
}

std::vector<std::string> SimulatedGpu::violations() const {
  const std::lock_guard lock(mutex_);
  return violations_;
}

std::set<int> SimulatedGpu::contexts() const {
  const std::lock_guard lock(mutex_);
  return contexts_;
}

std::size_t SimulatedGpu::resources_held() const {
  const std::size_t others = memory_.live_blocks() + network_->open_communicators();
  const std::lock_guard lock(mutex_);
  return others + streams_.size() + events_.size();
}

int SimulatedGpu::ordinal() {
  if (!current_device()) set_device(0);
  return context.ordinal;
}

Status SimulatedGpu::allocate_now(int ordinal, void*& data, std::size_t size) {
  data = memory_.allocate(ordinal, setup.only_counts ? 1 : size, setup.capacity);
  return memory_.set_live(data, true) ? Status::kSuccess : Status::kOutOfMemory;
}

std::optional<Queue::Mark> SimulatedGpu::last_record_of(EventHandle event) {
  const std::lock_guard lock(mutex_);
  ordinal();
  const auto found = events_.find(event);
  if (found != events_.end() && found->second->graph != nullptr) {
    violate("an event of a capture was used outside it");
    return std::nullopt;
  }
  if (found != events_.end() && found->second->last_record.valid()) {
    return found->second->last_record;
  }
  violate("an event was waited for that has not been recorded");
  return std::nullopt;
}

template <typename Work>
Status SimulatedGpu::enqueue(StreamHandle stream, Work work) {
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return kInvalidValue;
  submit(*queue, [work = std::move(work)](Queue& own) { own.push([&own, work] { work(own); }); });
  return Status::kSuccess;
}

}  // namespace roundel::test
