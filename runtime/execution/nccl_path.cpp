#include "runtime/execution/nccl_path.hpp"

#include <set>

#include "runtime/execution/executor.hpp"

namespace roundel {
namespace {

constexpr std::size_t kMostKnownLaunches = 4096;
/// NCCL keeps buffers of some megabytes for each peer that a rank sends to.
constexpr std::size_t kMostExchangingRanks = 16;

/// Chooses how half types are summed. An exchange sends every rank's terms straight to each other
/// rank. It loads no link more than a ring does, unless several ranks share a host's network
/// interface, since a ring would add up their terms first.
gpu::HalfSums half_sums_among(const RankContext& context, const std::vector<int>& ranks) {
  if (context.settings.nccl_half_sums != 0) return gpu::HalfSums::kAsTheyAre;
  const std::vector<int> hosts = context.hosts_of(ranks);
  const std::size_t host_count = std::set(hosts.begin(), hosts.end()).size();
  const bool is_cheap = host_count == 1 || host_count == ranks.size();
  return is_cheap && ranks.size() <= kMostExchangingRanks ? gpu::HalfSums::kExchanged
                                                          : gpu::HalfSums::kWidened;
}

/// Whether the signature fixes the sizes of the operation's NCCL calls.
bool has_fixed_sizes(const Request& request) {
  if (request.kind == Kind::kAlltoall) return request.has_outputs && !has_peers(request);
  return request.kind != Kind::kAllgather || request.has_outputs;
}

/// The workspace of GPU tensors whose copies take their place in a Pipeline.
class PipelineWorkspace final : public Workspace {
 public:
  explicit PipelineWorkspace(gpu::Pipeline& pipeline) : pipeline_(&pipeline) {}

  [[nodiscard]] bool holds(const Operand& operand) const override {
    return operand.device != kHost;
  }

  void begin(Operation& operation) override {
    if (std::exchange(last_begun_, &operation) != &operation) {
      pipeline_->follow(operation.stream_sync->begin());
      // Programs for torch.distributed count on its calls to run in order, with no wait between.
      if (operation.request.name.empty()) pipeline_->follow_earlier_launches();
    }
  }
  void end(Operation& operation) override {
    last_begun_ = nullptr;
    pipeline_->after([&operation](const gpu::Stream& ours) { operation.stream_sync->end(ours); });
  }

  std::shared_ptr<std::byte> allocate_scratch(std::size_t size) override {
    return {pipeline_->before().allocate(size), [pipeline = pipeline_](std::byte* data) {
              pipeline->after([data](const gpu::Stream& ours) { ours.free(data); });
            }};
  }
  std::byte* memory_for_result(Operation& operation) override {
    return operation.stream_sync->result();
  }

  void copy(const TensorView& from, const TensorView& to) override {
    pipeline_->before().copy(from, to);
  }
  void copy(const ByteList& from, const ByteList& to) override {
    pipeline_->before().copy(from, to);
  }
  void write_back(const TensorView& from, const TensorView& to) override {
    pipeline_->after([from, to](const gpu::Stream& ours) { ours.copy(from, to); });
  }
  void write_back(const ByteList& from, const ByteList& to) override {
    pipeline_->after([from, to](const gpu::Stream& ours) { ours.copy(from, to); });
  }

 private:
  gpu::Pipeline* pipeline_;
  const Operation* last_begun_ = nullptr;
};

}  // namespace

/// An Executor that launches on the communicator, through some streams and a fusion buffer.
///
/// It keeps grouped calls apart. NCCL's order of addition depends on where an element lies in its
/// call, and on the rest of its group, so their rounding would otherwise depend on what else
/// happened to be ready.
class NcclPath::Route {
 public:
  Route(const NcclPath& path, gpu::PipelineResources& resources, std::size_t first_half)
      : pipeline_(*path.communicator_, resources, path.shared_->half_size, first_half),
        backend_(pipeline_, path.half_sums_),
        workspace_(pipeline_),
        executor_(backend_, workspace_, path.ranks_, path.rank_, {path.fusion_threshold_, true}) {}

  Task run(std::span<Operation* const> operations) {
    co_await executor_.run(operations);
    co_await pipeline_.finish();
  }

 private:
  gpu::Pipeline pipeline_;
  gpu::NcclBackend backend_;
  PipelineWorkspace workspace_;
  Executor executor_;
};

NcclPath::NcclPath(const RankContext& context, const std::vector<int>& ranks,
                   const gpu::nccl::UniqueId& id)
    : shared_(context.gpu->nccl.get()),
      ranks_(ranks),
      rank_(context.placement.rank),
      fusion_threshold_(
          std::min(context.settings.fusion_threshold, context.settings.gpu_buffer_size)),
      half_sums_(half_sums_among(context, ranks)),
      communicator_(std::make_shared<gpu::Communicator>(context.gpu->binding.device(), id,
                                                        ranks.size(), group_rank_of(rank_, ranks))),
      eager_(std::make_unique<Route>(*this, shared_->resources, 0)) {}

NcclPath::~NcclPath() = default;

Task NcclPath::open(std::shared_ptr<NcclPath> path) {
  NcclContext& shared = *path->shared_;
  shared.watch.watch(path->communicator_);
  co_await path->communicator_->open();
  path->is_registered_ =
      shared.registrable &&
      path->communicator_->register_buffer({shared.registrable.get(), 2 * shared.half_size});
}

Task NcclPath::deregister(std::shared_ptr<NcclPath> path) {
  path->communicator_->deregister_buffer();
  path->is_registered_ = false;
  co_return;
}

Task NcclPath::launch(std::shared_ptr<NcclPath> path, Operations operations) {
  std::vector<Operation*> eager;
  for (const auto& operation : operations) {
    if (operation->request.is_captured) continue;
    path->shared_->watch.watch(operation);
    eager.push_back(operation.get());
  }
  co_await path->eager_->run(eager);
  // Captured operations go one by one, since no member knows which of them the others have in one
  // graph.
  for (const auto& operation : operations) {
    Capture* const capture = operation->stream_sync->capture();
    if (capture == nullptr) continue;
    std::erase_if(path->graphs_, [&](const std::weak_ptr<void>& graph) {
      return graph.expired() || graph.lock() == capture->graph.lock();
    });
    path->graphs_.push_back(capture->graph);
    Route route(*path, capture->resources, path->captured_launches_++ % 2);
    Operation* const alone = operation.get();
    co_await route.run({&alone, 1});
  }
}

Task NcclPath::close(std::shared_ptr<NcclPath> path, bool is_in_a_graph) {
  NcclWatch& watch = path->shared_->watch;
  co_await until([&watch] { return watch.in_flight_count() == 0; });
  path->communicator_->deregister_buffer();
  if (!is_in_a_graph) co_await path->communicator_->close();
  watch.forget(path->communicator_);
}

// NCCL connects the peers of an algorithm when a call first needs it, and chooses the algorithm by
// the sizes in the group. So a launch just like an earlier one has nothing to connect.
bool NcclPath::may_block(std::span<const std::shared_ptr<Operation>> operations) {
  std::size_t hash = 0;
  for (const auto& operation : operations) {
    if (operation->request.is_captured || !has_fixed_sizes(operation->request)) return true;
    hash = hash * 31 + std::hash<std::string>()(operation->signature);
  }
  if (known_launches_.size() == kMostKnownLaunches) known_launches_.clear();
  return known_launches_.insert(hash).second || !communicator_->is_blocking() ||
         !shared_->launcher.has_room_for(operations.size());
}

bool NcclPath::is_in_a_graph() const {
  return !std::ranges::all_of(graphs_, [](const auto& graph) { return graph.expired(); });
}

}  // namespace roundel
