// The compiled part of roundel/roundel.hpp.
#include <fmt/format.h>

#include <utility>

#include "roundel/roundel.hpp"
#include "runtime/api/captured_graph.hpp"
#include "runtime/api/instance.hpp"
#include "runtime/api/public_calls.hpp"

namespace roundel {
namespace {

Handle start(Request request, detail::Mode mode) {
  const Then then = mode == detail::Mode::kBlocking ? Then::kWait : Then::kCompute;
  return Handle(std::make_unique<Work>(instance::usable()->submit(std::move(request), then)));
}

Request message_for(Kind kind, TensorView data, int peer, const MessageOptions& options) {
  static_assert(kAnyRank == kNoPeer);
  if (options.tag < 0)
    throw UsageError(fmt::format("the tag is {}, but must be 0 or more", options.tag));
  Request request = request_for(kind, {std::move(data)},
                                {.process_set = options.process_set, .gpu = options.gpu});
  request.operands.front().peer = peer;
  request.tag = options.tag;
  return request;
}

detail::Rows run_for_rows(Request request) {
  if (has_gpu_tensors(request)) {
    throw UsageError(
        fmt::format("{0}() returns its result in host memory; on a GPU, use {0}_into()",
                    name_of(request.kind)));
  }
  const Work work = instance::usable()->submit(std::move(request), Then::kWait);
  work.wait();
  const OperationResult& result = work.operation->result;
  return {result.data, result.shape.front(), result.rows_from};
}

}  // namespace

void wait_quietly(const Work& work) noexcept {
  try {
    if (!instance::is_forked_child()) wait_in_order(work);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a destructor cannot throw
  }
}

void init() { instance::start(); }
void shutdown() { instance::stop(); }
bool is_initialized() { return instance::is_running(); }

int rank() { return instance::get()->placement().rank; }
int size() { return instance::get()->placement().size; }
int local_rank() { return instance::get()->placement().local_rank; }
int local_size() { return instance::get()->placement().local_size; }
int cross_rank() { return instance::get()->placement().cross_rank; }
int cross_size() { return instance::get()->placement().cross_size; }

std::optional<int> device() {
  const int ordinal = instance::usable()->binding().choose();
  return ordinal == kHost ? std::nullopt : std::optional(ordinal);
}

ProcessSet add_process_set(std::vector<int> ranks) {
  return {instance::usable()->add_process_set(std::move(ranks))};
}
void remove_process_set(ProcessSet process_set) {
  instance::usable()->remove_process_set(process_set.id);
}

void barrier(ProcessSet process_set) {
  start(request_for(Kind::kBarrier, {}, {.process_set = process_set}), detail::Mode::kBlocking)
      .wait();
}

Handle::Handle(std::unique_ptr<Work> work) : work_(std::move(work)) {}
Handle::Handle(Handle&& other) noexcept = default;

Handle& Handle::operator=(Handle&& other) noexcept {
  const Handle previous(std::exchange(work_, std::move(other.work_)));
  return *this;
}

Handle::~Handle() {
  if (work_) wait_quietly(*work_);
}

bool Handle::done() const { return !work_ || work_->done(); }

void Handle::wait() {
  instance::refuse_forked_child();
  if (work_) wait_in_order(*work_);
}

int Handle::source() const {
  if (!work_ || !work_->done() || work_->operation->source == kNoPeer) {
    throw UsageError(
        "only a receive that has ended has a source; call source() on the handle of recv_async(), "
        "after wait()");
  }
  return work_->operation->source;
}

/// The prepared operation, and its start while that has not been waited for.
struct Persistent::State {
  explicit State(PreparedOperation operation) : prepared(std::move(operation)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (work.operation) wait_quietly(work);
  }

  void start(Then then) {
    if (work.operation) throw UsageError("call wait() before the operation is started again");
    work = instance::usable()->start(prepared, then, prepared.request().stream);
  }

  PreparedOperation prepared;
  Work work;
};

Persistent::Persistent(std::unique_ptr<State> state) : state_(std::move(state)) {}
Persistent::Persistent(Persistent&& other) noexcept = default;
Persistent& Persistent::operator=(Persistent&& other) noexcept = default;
Persistent::~Persistent() = default;

Persistent::State& Persistent::state() const {
  if (!state_) throw UsageError("this persistent operation has been moved from");
  return *state_;
}

void Persistent::start() { state().start(Then::kCompute); }

bool Persistent::done() const { return !state_ || !state_->work.operation || state_->work.done(); }

void Persistent::wait() {
  instance::refuse_forked_child();
  if (state_ && state_->work.operation) wait_in_order(std::exchange(state_->work, {}));
}

void Persistent::run() {
  state().start(Then::kWait);
  wait();
}

Graph::Graph() : captured_(std::make_unique<CapturedGraph>(*instance::usable())) {}
Graph::Graph(Graph&& other) noexcept = default;
Graph& Graph::operator=(Graph&& other) noexcept = default;
Graph::~Graph() = default;

void Graph::replay(void* stream, const std::function<void()>& launch) {
  if (!captured_) throw UsageError("this graph has been moved from");
  const std::shared_ptr<Runtime> runtime = instance::usable();
  captured_->before_replay(*runtime);
  launch();
  captured_->after_replay(*runtime, static_cast<gpu::StreamHandle>(stream));
}

namespace detail {

Handle allreduce(std::vector<TensorView> inputs, std::vector<TensorView> outputs,
                 const Options& options, Mode mode) {
  Request request = request_for(Kind::kAllreduce, std::move(inputs), options);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    request.operands.at(index).output = std::move(outputs[index]);
  }
  return start(std::move(request), mode);
}

Persistent allreduce_init(TensorView data, const Options& options) {
  Request request = request_for(Kind::kAllreduce, {std::move(data)}, options);
  return Persistent(
      std::make_unique<Persistent::State>(instance::usable()->prepare(std::move(request))));
}

Handle broadcast(TensorView data, int root, const Options& options, Mode mode) {
  Request request = request_for(Kind::kBroadcast, {std::move(data)}, options);
  request.root = root;
  return start(std::move(request), mode);
}

Handle send(TensorView data, int to, const MessageOptions& options, Mode mode) {
  return start(message_for(Kind::kSend, std::move(data), to, options), mode);
}

Handle recv(TensorView data, int from, const MessageOptions& options, Mode mode) {
  return start(message_for(Kind::kReceive, std::move(data), from, options), mode);
}

void run_into(Blockwise collective, TensorView input, TensorView output, const Options& options) {
  constexpr std::array kKinds{Kind::kAllgather, Kind::kAlltoall, Kind::kReducescatter};
  Request request =
      request_for(kKinds.at(static_cast<std::size_t>(collective)), {std::move(input)}, options);
  request.has_outputs = true;
  request.operands.front().output = std::move(output);
  wait_in_order(instance::usable()->submit(std::move(request), Then::kWait));
}

Rows allgather(TensorView input, const Options& options) {
  return run_for_rows(request_for(Kind::kAllgather, {std::move(input)}, options));
}

Rows alltoall(TensorView input, std::span<const std::int64_t> splits, const Options& options) {
  Request request = request_for(Kind::kAlltoall, {std::move(input)}, options);
  if (!splits.empty()) request.splits.emplace(splits.begin(), splits.end());
  return run_for_rows(std::move(request));
}

Rows reducescatter(TensorView input, const Options& options) {
  return run_for_rows(request_for(Kind::kReducescatter, {std::move(input)}, options));
}

}  // namespace detail
}  // namespace roundel
