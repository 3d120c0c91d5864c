#include "runtime/execution/gpu_dispatcher.hpp"

#include <fmt/format.h>

#include <utility>

#include "ops/adasum/adasum_backend.hpp"
#include "ops/nccl/device.hpp"
#include "ops/nccl/lone_backend.hpp"
#include "ops/nccl/staged_backend.hpp"
#include "runtime/base/claims.hpp"
#include "runtime/execution/executor.hpp"
#include "runtime/execution/nccl_path.hpp"
#include "runtime/execution/workspace.hpp"

namespace roundel {
namespace {

// The keys of the claims in which members describe their GPUs.
constexpr std::string_view kGpus = "gpus";
constexpr std::string_view kNcclVersions = "versions";
constexpr std::string_view kNcclProblems = "problems";

/// Describes this rank's GPU and NCCL library. The claims of all members, once merged, are the
/// survey from which they decide whether NCCL can be used. `host` is this rank's host id.
Claims describe_gpu(const gpu::Device& device, int rank, int host) {
  const RankSet self(rank);
  Claims claims;
  // A GPU is identified by host and PCI bus id, as NCCL does. Ordinals differ between processes.
  const gpu::DeviceInfo info = device.info();
  claims.add(kGpus, fmt::format("{}\nthe {} at {}", host, info.name, info.bus_id), self);
  const gpu::nccl::Library& nccl = device.api().nccl();
  if (nccl.problem.empty()) {
    claims.add(kNcclVersions, gpu::nccl::version_text(nccl.version), self);
  } else {
    claims.add(kNcclProblems, nccl.problem, self);
  }
  return claims;
}

/// Says why the surveyed ranks have no common NCCL, and how to fix that. Empty if they have one.
std::string why_nccl_is_missing(const Claims& survey) {
  if (const auto problems = survey.by_key.find(kNcclProblems); problems != survey.by_key.end()) {
    return describe(problems->second, "has", "have") +
           ". Install a CUDA wheel of PyTorch, which includes NCCL, or install NCCL and put its "
           "folder in LD_LIBRARY_PATH";
  }
  const RanksByValue& versions = survey.by_key.find(kNcclVersions)->second;
  if (versions.size() == 1) return {};
  return fmt::format("the versions of NCCL differ: {}. Use the same environment on every host",
                     describe(versions, "has", "have"));
}

/// Says which of the surveyed ranks share a GPU, and how to fix that. Empty if none do.
std::string why_gpus_are_shared(const Claims& survey) {
  for (const auto& [gpu, ranks] : survey.by_key.find(kGpus)->second) {
    if (ranks.size() == 1) continue;
    return fmt::format(
        "{} share one GPU ({}), which NCCL does not allow. Start one rank for each GPU, "
        "call init() before using CUDA, and put tensors on hvd.device()",
        ranks.describe(), gpu.substr(gpu.find('\n') + 1));
  }
  return {};
}

// The keys of the claims that members exchange to create a communicator or a result.
constexpr std::string_view kUniqueId = "id";
constexpr std::string_view kDeterministic = "deterministic";
constexpr std::string_view kUsersAlgorithms = "algorithms";
constexpr std::string_view kProblems = "problems";
constexpr std::string_view kRegistered = "registered";
constexpr std::string_view kInAGraph = "graph";

/// A proposal for the time of a launch. Merging keeps the latest.
struct LatestTime final : Mergeable {
  void encode(std::string& bytes) const override { wire::put_number(bytes, time); }
  void merge(std::string_view encoded) override {
    time = std::max(time, wire::Reader(encoded).number());
  }

  LaunchOrder::Time time = 0;
};

/// The size of each half of the fusion buffer, which is a whole number of NCCL's widest accesses.
std::size_t half_size_for(const RankContext& context) {
  constexpr std::size_t kUnit = gpu::NcclBackend::kLeastCapacity;
  const auto ranks = static_cast<std::size_t>(context.placement.size);
  return std::max(context.settings.gpu_buffer_size / 2 / kUnit, ranks) * kUnit;
}

/// Adds a lone rank's operation to the CUDA graph that is capturing it.
Task capture_alone(Operation* operation, int rank) {
  const gpu::Stream& stream = operation->stream_sync->capture()->resources.main;
  gpu::LoneBackend backend(stream);
  DeviceWorkspace workspace(stream);
  Executor executor(backend, workspace, std::vector(1, rank), rank, {0});
  co_await executor.run({&operation, 1});
}

}  // namespace

/// The back end and executor that copy GPU tensors through host memory and the CPU back end.
struct GpuDispatcher::StagedPath {
  // Adasum averages the GPUs of a host first, as Horovod's does with NCCL. Programs scale their
  // learning rate for that.
  StagedPath(const RankContext& context, const std::vector<int>& ranks, std::size_t group_rank,
             Backend& inner)
      : host(inner, group_rank, context.hosts_of(ranks)),
        backend(backend_for(context, ranks.size(), group_rank, host)),
        workspace(context.gpu->staging->stream()),
        executor(*backend, workspace, ranks, context.placement.rank,
                 {context.settings.fusion_threshold}) {}

  static std::unique_ptr<Backend> backend_for(const RankContext& context, std::size_t group_size,
                                              std::size_t group_rank, Backend& host) {
    gpu::Staging& staging = *context.gpu->staging;
    if (group_size == 1) return std::make_unique<gpu::LoneBackend>(staging.stream());
    return std::make_unique<gpu::StagedBackend>(host, staging, group_rank,
                                                context.settings.gpu_buffer_size);
  }

  adasum::AdasumBackend host;
  std::unique_ptr<Backend> backend;
  DeviceWorkspace workspace;
  Executor executor;
};

GpuDispatcher::GpuDispatcher(const RankContext& context, int process_set,
                             const std::vector<int>& ranks, CpuCommunicator& cpu)
    : context_(&context), id_(process_set), ranks_(&ranks), cpu_(&cpu) {}

GpuDispatcher::~GpuDispatcher() = default;

Task GpuDispatcher::connect(std::string& refusal) {
  if (nccl_ || staged_) co_return;
  if (prefers_staging()) {
    connect_staged({});
    co_return;
  }
  const auto wanted = static_cast<GpuPath>(context_->settings.gpu_path);
  const int rank = context_->placement.rank;
  Claims survey = describe_gpu(context_->gpu->binding.device(), rank,
                               context_->transport->hosts()[static_cast<std::size_t>(rank)]);
  co_await cpu_->channel->exchange(survey);
  std::string obstacle = why_nccl_is_missing(survey);
  // If the user asked for NCCL, it may judge shared GPUs itself: its newest releases can allow
  // them.
  if (obstacle.empty() && wanted == GpuPath::kAuto) obstacle = why_gpus_are_shared(survey);

  if (obstacle.empty()) {
    co_await connect_nccl(refusal);
  } else if (wanted == GpuPath::kAuto) {
    connect_staged(obstacle);
  } else {
    refusal = "ROUNDEL_GPU_PATH is nccl, but " + obstacle;
  }
}

bool GpuDispatcher::prefers_staging() const {
  const auto wanted = static_cast<GpuPath>(context_->settings.gpu_path);
  return wanted == GpuPath::kHost || (wanted == GpuPath::kAuto && ranks_->size() == 1);
}

std::string_view GpuDispatcher::obstacle_to_capture() const {
  if (nccl_ || (prefers_staging() && ranks_->size() == 1)) return {};
  if (!staged_ && !prefers_staging()) return kNeedsWarmUp;
  return "a CUDA graph cannot capture it, since this process set's GPU tensors go through host "
         "memory and not through NCCL";
}

Task GpuDispatcher::connect_nccl(std::string& refusal) {
  GpuContext& shared = *context_->gpu;
  const gpu::Device& device = shared.binding.device();
  const RankSet self(context_->placement.rank);
  Claims claims;
  if (shared.is_deterministic) claims.add(kDeterministic, {}, self);
  try {
    if (!shared.nccl) {
      shared.nccl =
          std::make_unique<NcclContext>(device, half_size_for(*context_), context_->placement.rank,
                                        context_->log, shared.wake_engine);
    }
    if (group_rank() == 0) {
      const gpu::nccl::UniqueId id = gpu::make_unique_id(device.api().nccl().table);
      claims.add(kUniqueId, {id.bytes.data(), id.bytes.size()}, self);
    }
  } catch (const CollectiveError& error) {
    claims.add(kProblems, error.what(), self);
  }
  // Making the id makes NCCL copy its nccl.conf into the environment. So far only one member has
  // done that, so it must tell the others if the user has chosen algorithms.
  if (!shared.algorithms && gpu::nccl::are_algorithms_limited())
    claims.add(kUsersAlgorithms, {}, self);
  co_await exchange_claims(claims, refusal);
  if (!refusal.empty()) co_return;

  // The members must use the same algorithms, so one that asks for determinism decides for all.
  if (claims.by_key.contains(kDeterministic) && !claims.by_key.contains(kUsersAlgorithms)) {
    shared.is_deterministic = true;
    if (!shared.algorithms) shared.algorithms.emplace(gpu::nccl::kRepeatableOnly);
  }
  wire::Reader id(claims.by_key.find(kUniqueId)->second.begin()->first);
  nccl_ = std::make_shared<NcclPath>(*context_, *ranks_, id.raw<gpu::nccl::UniqueId>());
  shared.uses_nccl = true;
  co_await launch_in_order(NcclPath::open(nccl_));

  // NCCL needs all members to have registered their buffers, or none.
  Claims registered;
  registered.add(kRegistered, nccl_->is_registered() ? "yes" : "no", self);
  co_await cpu_->channel->exchange(registered);
  if (registered.by_key.begin()->second.size() > 1) {
    co_await launch_in_order(NcclPath::deregister(nccl_));
  }
  context_->log.write(
      Log::Level::kInfo,
      fmt::format("{} uses NCCL {} on cuda:{}, {} a registered buffer", name_of_set(id_),
                  gpu::nccl::version_text(device.api().nccl().version), device.ordinal(),
                  nccl_->is_registered() ? "with" : "without"));
}

void GpuDispatcher::connect_staged(std::string_view obstacle) {
  GpuContext& shared = *context_->gpu;
  if (!shared.staging) shared.staging = std::make_unique<gpu::Staging>(shared.binding.device());
  staged_ = std::make_unique<StagedPath>(*context_, *ranks_, group_rank(), *cpu_->backend);
  if (!obstacle.empty() && !std::exchange(shared.has_fallen_back, true) && group_rank() == 0) {
    context_->log.write(
        Log::Level::kWarning,
        fmt::format("GPU tensors go through host memory, which is slower, because {}", obstacle));
  }
}

Task GpuDispatcher::allocate_result(Operation& operation, std::string& refusal) {
  if (operation.request.has_outputs) co_return;
  Claims claims;
  try {
    operation.stream_sync->allocate_result(operation.result.size);
  } catch (const CollectiveError& error) {
    claims.add(kProblems, error.what(), RankSet(context_->placement.rank));
  }
  co_await exchange_claims(claims, refusal);
}

Task GpuDispatcher::exchange_claims(Claims& claims, std::string& refusal) {
  co_await cpu_->channel->exchange(claims);
  if (const auto problems = claims.by_key.find(kProblems); problems != claims.by_key.end()) {
    refusal = describe(problems->second, "found that", "found that");
  }
}

Task GpuDispatcher::run(Operations operations) {
  for (const auto& operation : operations) operation->stream_sync->commit();
  if (nccl_) {
    // NCCL has no Adasum.
    const auto others = std::stable_partition(
        operations.begin(), operations.end(),
        [](const auto& operation) { return operation->request.op == ReduceOp::kAdasum; });
    Operations launched(others, operations.end());
    operations.erase(others, operations.end());
    if (!launched.empty()) co_await launch_in_order(NcclPath::launch(nccl_, launched), launched);
    hear_launch_time(0);  // staging waits for the device, which may need another set's launch
  }
  if (!operations.empty()) co_await run_staged(std::move(operations));
}

Task GpuDispatcher::run_staged(Operations operations) {
  if (!staged_) connect_staged({});
  std::vector<Operation*> eager;
  for (const auto& operation : operations) {
    if (operation->request.is_captured) {
      co_await capture_alone(operation.get(), context_->placement.rank);
    } else {
      eager.push_back(operation.get());
    }
  }
  is_staging_ = true;
  co_await staged_->executor.run(eager);
  is_staging_ = false;
}

Task GpuDispatcher::close() {
  if (!nccl_) co_return;
  Claims graphs;
  if (nccl_->is_in_a_graph()) graphs.add(kInAGraph, {}, RankSet(context_->placement.rank));
  if (nccl_->has_captured()) co_await cpu_->channel->exchange(graphs);
  co_await launch_in_order(NcclPath::close(nccl_, !graphs.by_key.empty()));
  // A barrier: a member that exited while another was still closing would be taken for dead.
  LatestTime nothing;
  co_await cpu_->channel->exchange(nothing);
}

void GpuDispatcher::drop() {
  hear_launch_time(0);
  nccl_.reset();
  staged_.reset();
}

LaunchOrder::Time GpuDispatcher::propose_with_ballot() {
  has_proposed_ = nccl_ && context_->gpu->nccl->order.is_alone(id_);
  return has_proposed_ ? context_->gpu->nccl->order.propose(id_) : 0;
}

void GpuDispatcher::hear_launch_time(LaunchOrder::Time time) {
  launch_time_ = time;
  if (time == 0 && std::exchange(has_proposed_, false)) context_->gpu->nccl->order.withdraw(id_);
}

Task GpuDispatcher::launch_in_order(Task task, Launched launched) {
  NcclContext& shared = *context_->gpu->nccl;
  LatestTime latest;
  latest.time = std::exchange(launch_time_, 0);
  if (latest.time == 0) {
    // Other process sets wait for this exchange. It is short, because the members have just ended a
    // round together.
    latest.time = shared.order.propose(id_);
    co_await cpu_->channel->exchange(latest);
  }
  shared.order.settle(id_, latest.time);
  if (!shared.order.is_due(id_)) co_await until([&] { return shared.order.is_due(id_); });
  // This is asked only now, when no other task can have the right to call NCCL.
  const bool may_block = launched.empty() || nccl_->may_block(launched);
  co_await shared.launcher.run(std::move(task), may_block);
  shared.order.finish(id_);
  has_proposed_ = false;
}

std::size_t GpuDispatcher::group_rank() const {
  return group_rank_of(context_->placement.rank, *ranks_);
}

}  // namespace roundel
